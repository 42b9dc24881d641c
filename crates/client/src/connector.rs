use std::io;
use std::sync::Arc;

use rustls::client::Resumption;
use rustls::crypto::CryptoProvider;
use rustls::crypto::aws_lc_rs::{default_provider, kx_group};
use rustls::pki_types::pem::PemObject as _;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

pub type Stream = tokio_rustls::client::TlsStream<TcpStream>;

/// Opens TLS connections as a device does: trusting one CA, with a full handshake each time.
#[derive(Clone)]
pub struct Connector {
    tls: TlsConnector,
    pub host: String,
    pub port: u16,
}

impl Connector {
    pub fn new(host: &str, port: u16, ca: &str) -> io::Result<Self> {
        let mut roots = RootCertStore::empty();
        if roots.add_parsable_certificates(CertificateDer::pem_slice_iter(ca.as_bytes()).flatten()).0 == 0 {
            return Err(io::Error::other("the CA file holds no certificate"));
        }
        let provider = CryptoProvider { kx_groups: vec![kx_group::X25519], ..default_provider() };
        let builder =
            ClientConfig::builder_with_provider(Arc::new(provider)).with_safe_default_protocol_versions();
        let mut config =
            builder.map_err(io::Error::other)?.with_root_certificates(roots).with_no_client_auth();
        config.resumption = Resumption::disabled();
        Ok(Self { tls: Arc::new(config).into(), host: host.to_owned(), port })
    }

    pub async fn connect(&self) -> io::Result<Stream> {
        self.secure(TcpStream::connect((self.host.as_str(), self.port)).await?).await
    }

    pub async fn secure(&self, socket: TcpStream) -> io::Result<Stream> {
        socket.set_nodelay(true)?;
        self.tls.connect(ServerName::try_from(self.host.clone()).map_err(io::Error::other)?, socket).await
    }
}
