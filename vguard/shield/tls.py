"""The TLS context that uvicorn would have built from vLLM's flags."""

import ssl

from vguard.shield.config import TlsConfig


def server_context(tls: TlsConfig) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.VerifyMode(tls.cert_reqs)
    if tls.ciphers:
        context.set_ciphers(tls.ciphers)
    load_files(context, tls)
    return context


def load_files(context: ssl.SSLContext, tls: TlsConfig) -> None:
    # With no password, OpenSSL would ask for an encrypted key's at the terminal.
    context.load_cert_chain(tls.certfile, tls.keyfile, password="")
    if tls.ca_certs:
        context.load_verify_locations(tls.ca_certs)
