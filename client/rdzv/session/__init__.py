"""The client without its I/O. The blocking and the asyncio front end both drive what is here."""
