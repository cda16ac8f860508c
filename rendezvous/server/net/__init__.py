"""Listeners, epoll and TLS. Only bytes pass through here."""
