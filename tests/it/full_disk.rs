//! A data folder on a real file system that has no byte free.

use std::io::Write as _;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::Signal;

use crate::harness::*;

const MESSAGES: usize = 40;

/// A file system of 24 MB.
struct Mounted(PathBuf);

impl Mounted {
    fn at(path: PathBuf, kind: &str) -> Self {
        std::fs::create_dir(&path).unwrap();
        let script = match kind {
            "tmpfs" => "mount -t tmpfs -o size=24m tmpfs data",
            _ => "truncate -s 24M image && mkfs.ext4 -q -m 0 image && mount -o loop image data",
        };
        let mounted = Command::new("sh").args(["-ec", script]).current_dir(path.parent().unwrap()).status();
        assert!(mounted.unwrap().success(), "{script}");
        Self(path)
    }

    /// Takes whatever is free, as another program would.
    fn fill(&self) {
        let mut filler =
            std::fs::File::options().create(true).append(true).open(self.0.join("filler")).unwrap();
        for size in [1 << 16, 1 << 10] {
            while filler.write_all(&vec![0; size]).and_then(|()| filler.sync_all()).is_ok() {}
        }
        assert!(free_bytes(&self.0) < 4096);
    }
}

impl Drop for Mounted {
    fn drop(&mut self) {
        Command::new("umount").arg("--lazy").arg(&self.0).status().unwrap();
    }
}

fn free_bytes(path: &Path) -> u64 {
    let stats = rustix::fs::statvfs(path).unwrap();
    stats.f_bavail * stats.f_frsize
}

#[tokio::test]
#[ignore = "needs root and mkfs.ext4, to mount small file systems"]
async fn with_no_byte_free_it_starts_consumers_drain_and_devices_go_on() {
    for (kind, signal) in
        [("tmpfs", Signal::KILL), ("tmpfs", Signal::TERM), ("ext4", Signal::KILL), ("ext4", Signal::TERM)]
    {
        let folder = folder_with(&format!("{RELAXED}upstream_bytes_per_device = 100000000"));
        let disk = Mounted::at(folder.path().join("data"), kind);
        let mut server = Server::in_folder(folder).await;
        server
            .admin
            .post("projects/farm/locations/local/registries", json!({ "id": "fleet" }))
            .await
            .unwrap();
        server.subscription("events").await;
        let mut pump = server.device("pump").await;
        let mut client = pump.mqtt().await;
        for _ in 0..MESSAGES {
            client.publish_acknowledged("/devices/pump/events", &[b'x'; 200_000]).await;
        }

        // Twice, so that the second start finds nothing that the first could give up.
        for _ in 0..2 {
            disk.fill();
            server.stop(signal).await;
            disk.fill();
            server = server.start_again().await;
        }
        disk.fill();
        eventually(async || server.admin.metrics().await.contains("\nweirgate_disk_full 1").then_some(()))
            .await;
        pump.mqtt_port = server.mqtt.clone();
        let mut client = pump.mqtt().await;
        client.send(&client.version.publish("/devices/pump/events", Some(1), b"after")).await.unwrap();
        server.admin.get("projects/farm/activity").await.unwrap();

        let mut delivered = payloads(&server.drain("events").await);
        assert!(matches!(client.next().await, Some(Packet::PubAck { id: 1, .. })), "{kind} {signal:?}");
        delivered.extend(payloads(&server.drain("events").await));
        assert_eq!((delivered.len(), &*delivered[MESSAGES]), (MESSAGES + 1, "after"), "{kind} {signal:?}");
        server.device("new").await;
        assert!(server.stop(Signal::TERM).await.success(), "{}", server.log());
    }
}
