"""A throwaway certificate authority."""

from pathlib import Path

import trustme


class Authority:
    def __init__(self, directory, name="authority"):
        self._authority, self._directory = trustme.CA(), Path(directory)
        self.certificate = self._directory / f"{name}.pem"
        self._authority.cert_pem.write_to_path(self.certificate)

    def create_certificate(self, name):
        """Return the paths of a certificate for localhost, and of its key."""
        issued = self._authority.issue_cert("localhost", "127.0.0.1")
        certificate, key = self._directory / f"{name}.pem", self._directory / f"{name}.key"
        issued.cert_chain_pems[0].write_to_path(certificate)
        issued.private_key_pem.write_to_path(key)
        return certificate, key
