//! The peers, each with no logging, no delay on TCP, large queues and Weirgate's own certificate.

use anyhow::{Context as _, Result};
use weirgate_client::Connector;

use crate::server::{Server, Weirgate, new_folder, pinned, until};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Peer {
    Mosquitto,
    Rumqttd,
    Nats,
    Nginx,
}

const MOSQUITTO: &str = "
user root
listener PORT 127.0.0.1
certfile certificate.pem
keyfile key.pem
allow_anonymous true
set_tcp_nodelay true
log_type none
max_queued_messages 0
max_inflight_messages 1000
";

const RUMQTTD: &str = "
id = 0
[router]
max_connections = 20000
max_outgoing_packet_count = 200
max_segment_size = 104857600
max_segment_count = 20
[v4.1]
name = 'tls'
listen = '127.0.0.1:PORT'
next_connection_delay_ms = 0
tls = { certpath = 'certificate.pem', keypath = 'key.pem' }
connections = { connection_timeout_ms = 60000, max_payload_size = 300000, max_inflight_count = 1000 }
";

const NATS: &str = "
server_name: bench
listen: '127.0.0.1:-1'
log_file: '/dev/null'
jetstream { store_dir: 'store' }
mqtt {
  listen: '127.0.0.1:PORT'
  max_ack_pending: 30000
  tls { cert_file: 'certificate.pem', key_file: 'key.pem', timeout: 30 }
}
";

const NGINX: &str = "
daemon off;
master_process off;
pid nginx.pid;
error_log stderr crit;
events { worker_connections 8192; }
http {
  access_log off;
  client_body_temp_path body;
  keepalive_requests 1000000;
  server {
    listen 127.0.0.1:PORT ssl backlog=4096;
    ssl_protocols TLSv1.3;
    ssl_certificate certificate.pem;
    ssl_certificate_key key.pem;
    location / { default_type application/json; return 200 '{}'; }
  }
}
";

impl Peer {
    pub(crate) async fn start(self, certified: &Weirgate) -> Result<Server> {
        let (program, arguments, config) = match self {
            Self::Mosquitto => ("mosquitto", "-c config.toml", MOSQUITTO),
            Self::Rumqttd => ("rumqttd", "-q -c config.toml", RUMQTTD),
            Self::Nats => ("nats-server", "-c config.toml", NATS),
            Self::Nginx => ("nginx", "-p . -e stderr -c config.toml", NGINX),
        };
        let read = |name: &str| {
            std::fs::read_to_string(certified.server.folder.path().join("data/certs").join(name))
        };
        let (folder, port, pem) = (new_folder()?, weirgate_testbed::free_port(), read("server.pem")?);
        let (certificate, key) =
            pem.split_at(pem.find("-----BEGIN PRIVATE").context("server.pem has no key")?);
        let config = config.replace("PORT", &port.to_string());
        for (name, text) in [("config.toml", &*config), ("certificate.pem", certificate), ("key.pem", key)] {
            std::fs::write(folder.path().join(name), text)?;
        }
        let process = pinned("0", program, &folder)
            .args(arguments.split(' '))
            .stderr(std::process::Stdio::null())
            .spawn()?;
        let connector = Connector::new("127.0.0.1", port, &read("ca.pem")?)?;
        until(&format!("{program}'s start"), 20, async || connector.connect().await.is_ok()).await?;
        Ok(Server::new(process, connector, folder))
    }
}
