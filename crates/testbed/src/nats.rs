use std::path::Path;

use anyhow::Result;
use tempfile::TempDir;
use tokio::process::Child;

use crate::{PASSWORD, PASSWORD_IN_URL, free_port, logged, wait_for};

/// One NATS server, with JetStream. The variable `NATS_SERVER` names another program than Debian's.
pub struct Nats {
    pub port: u16,
    process: Option<Child>,
    starts: usize,
    folder: TempDir,
}

impl Nats {
    /// One server, or a cluster of several. With `tls`, a PEM file of their certificate and key,
    /// they take nothing else from clients.
    pub async fn start(count: usize, tls: Option<&Path>) -> Result<Vec<Self>> {
        let routes: Vec<_> = (0..count).map(|_| format!("127.0.0.1:{}", free_port())).collect();
        let mut servers = Vec::new();
        for (number, route) in routes.iter().enumerate() {
            let mut server =
                Self { port: free_port(), process: None, starts: 0, folder: tempfile::tempdir()? };
            let mut config = format!(
                "server_name: nats{number}\nlisten: '127.0.0.1:{}'\njetstream {{ store_dir: store }}\n\
                authorization {{ user: weirgate, password: '{PASSWORD}' }}\n",
                server.port
            );
            if count > 1 {
                // Unadvertised, so that a node knows only the ways that it is given.
                let all = routes.join("', 'nats://");
                config += &format!(
                    "cluster {{ name: test, listen: '{route}', no_advertise: true, routes: ['nats://{all}'] }}\n"
                );
            }
            config.extend(tls.map(|pem| format!("tls {{ cert_file: {pem:?}, key_file: {pem:?} }}\n")));
            std::fs::write(server.folder.path().join("nats.conf"), config)?;
            server.start_again().await?;
            servers.push(server);
        }
        Ok(servers)
    }

    /// Through `ports`, which are the servers' own or [`Cable`](crate::Cable)s'.
    pub fn url(ports: impl Iterator<Item = u16>) -> String {
        ports
            .map(|port| format!("nats://weirgate:{PASSWORD_IN_URL}@127.0.0.1:{port}"))
            .collect::<Vec<_>>()
            .join(",")
    }

    pub async fn kill(&mut self) -> Result<()> {
        if let Some(mut process) = self.process.take() {
            process.kill().await?;
        }
        Ok(())
    }

    /// While it is stopped.
    pub fn lose_its_data(&self) -> Result<()> {
        Ok(std::fs::remove_dir_all(self.folder.path().join("store"))?)
    }

    pub async fn start_again(&mut self) -> Result<()> {
        let program = std::env::var_os("NATS_SERVER").unwrap_or("/usr/sbin/nats-server".into());
        self.process = Some(logged(program, self.folder.path())?.args(["-c", "nats.conf"]).spawn()?);
        self.starts += 1;
        wait_for(self.folder.path(), "Server is ready", self.starts).await
    }
}
