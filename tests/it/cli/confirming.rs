//! The question before a command throws data away, on a real pseudo-terminal.

use std::fs::File;
use std::io::{Read as _, Write as _};

use rustix::fs::{Mode, OFlags};
use rustix::pty::{OpenptFlags, grantpt, openpt, ptsname, unlockpt};

use super::*;

const QUESTION: &str = "(y/N)?";
const END_OF_INPUT: &str = "\x04";

impl Server {
    /// Runs `weirgate WORDS` on a terminal where `typed` is typed. All that it shows is in `out`.
    async fn run_on_terminal(&self, words: &str, typed: &str) -> Ran {
        let controller = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
        grantpt(&controller).unwrap();
        unlockpt(&controller).unwrap();
        let name = ptsname(&controller, Vec::new()).unwrap();
        let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
        let open = || rustix::fs::open(&name, flags, Mode::empty()).unwrap();
        let mut child = weirgate(self.folder.path())
            .args(shlex::split(words).unwrap())
            .stdin(open())
            .stdout(open())
            .stderr(open())
            .spawn()
            .unwrap();
        let mut controller = File::from(controller);
        controller.write_all(typed.as_bytes()).unwrap();
        let code = within(child.wait()).await.unwrap().code().unwrap();
        let mut bytes = Vec::new();
        // A terminal that nobody holds any more ends in an error.
        controller.read_to_end(&mut bytes).ok();
        Ran { code, out: String::from_utf8_lossy(&bytes).into_owned(), bytes, err: String::new() }
    }

    /// Checks that the command names its `losses`, changes nothing that `showing` prints when it is
    /// refused, and changes it when it is agreed to.
    async fn assert_asks(&self, words: &str, losses: &[&str], showing: &str) {
        let before = self.run(showing).await.ok();
        self.run_on_terminal(words, "n\n")
            .await
            .gives(1, losses)
            .gives(1, &[QUESTION, "nothing was changed"]);
        assert_eq!(self.run(showing).await.ok(), before, "{words}");
        self.run_on_terminal(words, "y\n").await.gives(0, &[QUESTION]);
        assert_ne!(self.run(showing).await.out, before, "{words}");
    }

    async fn assert_does_not_ask(&self, words: &str) {
        let shown = self.run_on_terminal(words, "n\n").await.ok();
        assert!(!shown.contains(QUESTION), "{shown}");
    }

    /// Makes subscriptions that have three messages waiting.
    async fn with_backlogs(subscriptions: &[&str]) -> Self {
        let server = Self::relaxed().await;
        for id in subscriptions {
            server.run(&format!("subscriptions create {id}")).await.ok();
        }
        let mut pump = server.device("pump").await.http().await;
        for _ in 0..3 {
            pump.publish(&[b'x'; 1_000]).await.unwrap();
        }
        server
    }

    async fn waiting_in(&self, id: &str) -> Value {
        self.admin.get(&format!("projects/farm/subscriptions/{id}/backlog")).await.unwrap()["messages"].take()
    }
}

#[tokio::test]
async fn deleting_a_backlog_takes_a_yes_but_not_from_a_script_or_with_quiet() {
    let server = Server::with_backlogs(&["asked", "quiet", "short", "script"]).await;
    for answer in ["n\n", "\n", "yesterday\n", END_OF_INPUT] {
        let ran = server.run_on_terminal("subscriptions delete asked", answer).await;
        ran.gives(1, &["3 unacknowledged messages", "kB", QUESTION]);
        assert_eq!(server.waiting_in("asked").await, 3);
    }
    server.run_on_terminal("subscriptions delete asked", "Yes\n").await.gives(0, &[QUESTION, "Deleted"]);
    server.assert_does_not_ask("subscriptions delete quiet --quiet").await;
    server.assert_does_not_ask("-q subscriptions delete short").await;
    assert_eq!(server.run("subscriptions delete script").await.gives(0, &["Deleted"]).err, "");

    server.run("subscriptions create empty").await.ok();
    server.run("subscriptions seek empty --time 2999-01-01T00:00:00Z").await.ok();
    server.assert_does_not_ask("subscriptions delete empty").await;
    assert_eq!(server.run("subscriptions list --json").await.json(), json!([]));
}

#[tokio::test]
async fn only_a_seek_that_skips_messages_asks() {
    let server = Server::with_backlogs(&["app"]).await;
    server.assert_does_not_ask("subscriptions seek app --time 2020-01-01T00:00:00+02:00").await;
    let ahead = "subscriptions seek app --time 2999-01-01T00:00:00Z";
    server.run_on_terminal(ahead, "n\n").await.gives(1, &["3 unacknowledged messages", QUESTION]);
    assert_eq!(server.waiting_in("app").await, 3);
    server.run_on_terminal(ahead, "y\n").await.ok();
    assert_eq!(server.waiting_in("app").await, 0);
    server.assert_does_not_ask(ahead).await;
}

#[tokio::test]
async fn deleting_a_topic_says_how_much_it_holds() {
    let server = Server::with_backlogs(&["app"]).await;
    server.run("registries update fleet --event-notification-config elsewhere").await.ok();
    let bytes = eventually(async || {
        let storage = server.admin.get("projects/farm/topics/events/storage").await.unwrap();
        storage["bytes"].as_u64().filter(|&bytes| bytes >= 3_000)
    });
    let size = indicatif::DecimalBytes(bytes.await).to_string();
    server.run_on_terminal("topics delete events", "n\n").await.gives(1, &[&size, "1 subscription alone"]);
    server.run("subscriptions delete app").await.ok();
    server.assert_asks("topics delete events", &["throws away"], "topics list").await;
}

#[tokio::test]
async fn a_registry_is_asked_about_where_it_would_lose_a_route_or_a_ca() {
    let server = Server::relaxed().await;
    let showing = "registries describe fleet";
    let update = |flags: &str| format!("registries update fleet {flags}");
    let alarms = "--event-notification-config topic=alarms,subfolder=alarm";
    let authority = "--public-key-path data/certs/ca.pem";
    let others = format!("--state-pubsub-topic states --presence-topic online {authority}");
    server.assert_does_not_ask(&update(&format!("{alarms} {others}"))).await;
    server.assert_does_not_ask(&update(&format!("{alarms} --event-notification-config rest {others}"))).await;

    let lost = ["1 route (events/alarm to alarms)"];
    server.assert_asks(&update("--event-notification-config rest"), &lost, showing).await;
    server.assert_asks(&update("--state-pubsub-topic ''"), &["states to states"], showing).await;
    server.run_on_terminal(&update("--presence-topic ''"), "n\n").await.gives(1, &["presence to online"]);
    let mut params = rcgen::CertificateParams::default();
    params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    server.write(
        "other.pem",
        params
            .self_signed(&rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap())
            .unwrap()
            .pem(),
    );
    server.assert_asks(&update("--public-key-path other.pem"), &["1 CA certificate"], showing).await;
    server.assert_asks("registries delete fleet", &["2 routes", "1 CA certificate"], showing).await;
}

#[tokio::test]
async fn a_device_is_asked_about_where_it_would_lose_metadata_a_key_or_everything() {
    let server = Server::relaxed().await;
    let showing = "devices describe pump";
    server.device("pump").await;
    server.assert_does_not_ask("devices update pump --metadata site=north,floor=2").await;
    server.assert_does_not_ask("devices update pump --blocked").await;
    server
        .assert_asks("devices update pump --metadata site=south", &["1 metadata entry (floor)"], showing)
        .await;
    server.assert_asks("credentials delete pump --index 0", &["leaves it 0 keys"], showing).await;
    server.assert_asks("devices delete pump", &["0 keys, 1 config, 0 states"], showing).await;
}
