//! `serve --demo`.

use std::path::Path;
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};
use tokio::io::{AsyncBufReadExt as _, BufReader};
use tokio::process::{Child, Command};

use super::operator::{Operator, between};
use crate::harness::*;

/// The demo, with `tmp` in `folder` for its temporary files.
fn demo_in(folder: &Path) -> Command {
    std::fs::create_dir(folder.join("tmp")).unwrap();
    let mut command = weirgate(folder);
    command
        .args(["serve", "--demo"])
        .args(["mqtt", "http", "admin"].map(|port| format!("--{port}-listen=127.0.0.1:0")));
    command.env("TMPDIR", folder.join("tmp")).stdout(Stdio::piped()).stderr(Stdio::null());
    command
}

/// What it prints, up to its link, and a stranger at that address.
async fn read_banner(demo: &mut Child) -> (String, Operator) {
    let (mut output, mut banner) = (BufReader::new(demo.stdout.take().unwrap()), String::new());
    while !banner.contains("/sign-in") {
        assert_ne!(within(output.read_line(&mut banner)).await.unwrap(), 0, "it did not start");
    }
    let stranger = Operator::at(format!("http://{}", between(&banner, "http://", "/")), "");
    (banner, stranger)
}

#[tokio::test]
async fn the_demo_soon_shows_every_kind_of_refusal_and_touches_no_real_data() {
    let folder = tempfile::tempdir().unwrap();
    let files = |name: &str| std::fs::read_dir(folder.path().join(name)).unwrap().count();
    for (name, file) in [("data", "admin.token"), ("certs", "server.pem")] {
        std::fs::create_dir(folder.path().join(name)).unwrap();
        std::fs::write(folder.path().join(name).join(file), "real").unwrap();
    }
    let mut demo = demo_in(folder.path()).spawn().unwrap();
    let (banner, stranger) = read_banner(&mut demo).await;
    stranger.post("/sign-in", &[("token", "real")]).await.assert(403, "wrong");
    let owner = stranger.signed_in(between(&banner, "#token=", "\n")).await;

    let pump = "/projects/demo/locations/local/registries/pump-stations/devices/pump-1";
    owner.sees(&format!("{pump}/config"), &["Acknowledged", "applied_config"]).await;
    assert!(within(owner.watch(pump).await.chunk()).await.unwrap().unwrap().starts_with(b"data: "));
    assert!(owner.submit(pump, "send-command", &[("data", "flush")]).await.contains("was delivered"));
    owner.sees("/projects/demo/agents?agent=support-assistant", &["batch-summaries", "class=\"bar"]).await;
    owner.sees("/projects/demo/subscriptions", &[">archive<", ">dashboard<"]).await;
    owner.sees("/projects/demo/tenant/requests", &["Grant"]).await;
    let faults =
        ["limit-1 exceeded", "is not allowed", "is blocked", "3 days behind", "keys signed this JWT"];
    owner.sees("/projects/demo", &faults).await;

    assert_eq!(files("tmp"), 1);
    kill_process(Pid::from_raw(demo.id().unwrap() as i32).unwrap(), Signal::INT).unwrap();
    assert!(within(demo.wait()).await.unwrap().success());
    assert_eq!(["tmp", "data", "certs"].map(files), [0, 1, 1]);
    assert_eq!(std::fs::read_to_string(folder.path().join("data/admin.token")).unwrap(), "real");
}

#[tokio::test]
async fn the_demo_does_not_print_a_token_from_the_environment() {
    let folder = tempfile::tempdir().unwrap();
    let mut demo = demo_in(folder.path()).env("WEIRGATE_ADMIN_TOKEN", "also-in-production").spawn().unwrap();
    let (banner, stranger) = read_banner(&mut demo).await;
    assert!(banner.contains("$WEIRGATE_ADMIN_TOKEN") && !banner.contains("also-in-production"), "{banner}");
    assert_eq!(stranger.signed_in("also-in-production").await.get("/").await.location(), "/projects/demo");
}
