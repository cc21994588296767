"""The certificate authorities that a webhook's receiver or proxy is verified against."""

import os
import ssl

import structlog

# Requests, curl and Node.js read these, so a machine behind a TLS-inspecting proxy has them set.
_BUNDLE_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS")
CERTIFICATE_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR", *_BUNDLE_VARIABLES)


def create_tls_context() -> ssl.SSLContext:
    """Trust the system's store, and each file or directory in `CERTIFICATE_VARIABLES`."""
    context = ssl.create_default_context()  # OpenSSL reads SSL_CERT_FILE and SSL_CERT_DIR
    context.set_alpn_protocols(["http/1.1"])
    for variable in _BUNDLE_VARIABLES:
        if not (path := os.getenv(variable)):
            continue
        try:
            if os.path.isdir(path):
                context.load_verify_locations(capath=path)
            else:
                context.load_verify_locations(cafile=path)
        except OSError as error:  # the other authorities may suffice
            structlog.get_logger().warning(
                "cannot load certificates", variable=variable, path=path, cause=error.strerror
            )
    return context
