import trustme

import rdzv


class Certificates:
    """A CA, and a server's and a client's certificate from it, each in one file with its key."""

    def __init__(self, folder, server_names=("127.0.0.1", "localhost")):
        folder.mkdir(exist_ok=True)
        authority = trustme.CA()
        self.ca, self.server, self.client = (folder / f"{name}.pem" for name in ("ca", "server", "client"))
        authority.cert_pem.write_to_path(self.ca)
        authority.issue_cert(*server_names).private_key_and_cert_chain_pem.write_to_path(self.server)
        authority.issue_cert("client.example").private_key_and_cert_chain_pem.write_to_path(self.client)
        self.named_client = folder / "named-client.pem"  # the others have no common name
        named = authority.issue_cert("client.example", common_name="rdzv")
        named.private_key_and_cert_chain_pem.write_to_path(self.named_client)

    @property
    def of_client(self):
        return rdzv.Tls(self.ca, self.client)
