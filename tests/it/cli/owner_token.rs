//! The owner's token: where it comes from, and what `weirgate token` says of it.

use rustix::process::Signal;

use super::serving::{Serving, read, refused_start};
use super::*;

const VARIABLE: &str = "WEIRGATE_ADMIN_TOKEN";
/// As `openssl rand -hex 16` prints.
const CHOSEN: &str = "5f1d3c9a7b2e4d6f8a0c1e3b5d7f9a2c";
const FILE: &str = "data/admin.token";

async fn start(folder: &Path) -> Serving {
    Serving::start(folder, &mut weirgate(folder)).await
}

async fn start_with_variable(folder: &Path) -> Serving {
    Serving::start(folder, weirgate(folder).env(VARIABLE, CHOSEN)).await
}

async fn run_with_variable(folder: &Path, token: &str, words: &str) -> Ran {
    finish(weirgate(folder).env(VARIABLE, token).args(words.split(' ')), b"").await
}

#[tokio::test]
async fn a_token_from_the_variable_is_neither_reset_nor_replaced_by_a_stale_file() {
    let temporary = tempfile::tempdir().unwrap();
    let folder = temporary.path();
    start(folder).await.stop().await;
    let stale = read(folder, FILE);
    let assert_explained = async || {
        for (words, code) in [("token --reset", 1), ("token", 5), ("registries list", 5)] {
            assert_eq!(run(folder, words).await.gives(code, &["last started with", VARIABLE]).out, "");
        }
        assert_eq!(read(folder, FILE), stale);
    };

    let gateway = start_with_variable(folder).await;
    assert_explained().await;
    assert!(gateway.takes(CHOSEN).await && !gateway.takes(&stale).await);
    assert!(gateway.log().contains("admin.token"));
    assert_eq!(run_with_variable(folder, CHOSEN, "token").await.ok().trim(), CHOSEN);
    run_with_variable(folder, CHOSEN, "registries list").await.ok();
    gateway.stop().await;
    assert_explained().await;

    let gateway = start(folder).await;
    let new = run(folder, "token --reset").await.ok();
    assert!(gateway.takes(&new).await && !gateway.takes(&stale).await);
}

#[tokio::test]
async fn the_running_gateway_has_the_last_word() {
    let temporary = tempfile::tempdir().unwrap();
    let folder = temporary.path();
    let _gateway = start_with_variable(folder).await;
    // As when the disk had no room even for this.
    std::fs::remove_file(folder.join("data/admin.token.unused")).unwrap();
    assert_eq!(run(folder, "token --reset").await.gives(1, &["old one still works", VARIABLE]).out, "");
    assert_eq!(run(folder, "token").await.gives(5, &["does not take", "admin.token"]).out, "");
    run(folder, "registries list").await.gives(5, &["does not take", "admin.token", VARIABLE]);
}

#[tokio::test]
async fn a_variable_that_only_this_shell_has_is_named_as_the_cause() {
    let server = Server::start().await;
    for words in ["token", "registries list"] {
        let ran = run_with_variable(server.folder.path(), CHOSEN, words).await;
        assert_eq!(ran.gives(5, &["does not take", "this shell's", VARIABLE]).out, "");
    }
}

#[tokio::test]
async fn a_reset_that_the_gateway_cannot_confirm_is_no_success() {
    let server = Server::start().await;
    server.signal(Signal::STOP);
    let new = server.run("token --reset").await.gives(3, &["has not confirmed"]).out;
    server.signal(Signal::CONT);
    eventually(async || server.admin.with_token(new.trim()).get(REGISTRY).await.ok()).await;
}

#[tokio::test]
async fn a_short_token_is_refused_at_start_with_a_cure_that_works() {
    let temporary = tempfile::tempdir().unwrap();
    let folder = temporary.path();
    for short in ["admin", "fifteen-letters"] {
        let ran = refused_start(weirgate(folder).env(VARIABLE, short)).await;
        ran.gives(1, &[VARIABLE, "at least 16", "openssl rand -hex 16"]);
    }
    start_with_variable(folder).await.stop().await;

    let cut_short = format!("wg_{CHOSEN}");
    for (token, fault) in [("admin", "too short"), ("", "too short"), (&cut_short, "cut short")] {
        std::fs::write(folder.join(FILE), token).unwrap();
        refused_start(&mut weirgate(folder)).await.gives(1, &["admin.token", fault, "token --reset"]);
    }
    let new = run(folder, "token --reset").await.ok();
    assert!(start(folder).await.takes(&new).await);
}

#[tokio::test]
async fn a_file_that_is_spoiled_while_the_gateway_runs_changes_nothing_and_is_named() {
    let temporary = tempfile::tempdir().unwrap();
    let folder = temporary.path();
    let gateway = start(folder).await;
    let token = read(folder, FILE);
    for (spoiled, fault) in [("admin", "this has 5"), ("", "this has 0"), (&token[..30], "cut short")] {
        std::fs::write(folder.join(FILE), spoiled).unwrap();
        eventually(async || gateway.log().contains(fault).then_some(())).await;
        assert!(gateway.takes(&token).await && !gateway.takes(spoiled).await);
        for words in ["token", "registries list"] {
            assert_eq!(run(folder, words).await.gives(1, &["admin.token", "token --reset"]).out, "");
        }
    }
    std::fs::remove_file(folder.join(FILE)).unwrap();
    run(folder, "token").await.gives(1, &["admin.token is missing", "token --reset"]);
    let new = run(folder, "token --reset").await.ok();
    assert!(gateway.takes(&new).await && !gateway.takes(&token).await);
}

#[tokio::test]
async fn a_missing_file_is_named_only_beside_existing_data() {
    let temporary = tempfile::tempdir().unwrap();
    let folder = temporary.path();
    let gateway = start(folder).await;
    assert!(!gateway.log().contains("missing"), "{}", gateway.log());
    gateway.stop().await;

    std::fs::remove_file(folder.join(FILE)).unwrap();
    let gateway = start(folder).await;
    assert!(gateway.log().lines().any(|line| line.contains("WARN") && line.contains("admin.token")));
    assert!(gateway.takes(&run(folder, "token").await.ok()).await);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL and nats-server"]
async fn in_a_cluster_a_reset_succeeds_only_once_it_is_shared() {
    let engines = Engines::start(1).await;
    let first = Server::in_folder(folder_with(&engines.section())).await;
    let mut second = Server::in_folder(folder_with(&engines.section())).await;
    let takes =
        async |node: &Server, token: &str| node.admin.with_token(token.trim()).get("gateway").await.ok();

    second.write(FILE, "");
    let token = first.run("token --reset").await.ok();
    eventually(async || takes(&second, &token).await).await;
    assert!(second.log().contains("admin.token"));

    second.stop(Signal::TERM).await;
    second.run("token").await.gives(0, &["This node is stopped"]);
    let later = second.run("token --reset").await.gives(3, &["old token works on the other nodes"]).out;
    assert!(takes(&first, &token).await.is_some());
    second.write("data/certs/ca.key", "");
    let mut second = second.start_again().await;
    eventually(async || takes(&first, &later).await).await;
    assert!(second.log().contains("ca.key"));

    second.stop(Signal::TERM).await;
    let folder = second.folder.path();
    let mut command = weirgate(folder);
    let _node = Serving::start(folder, command.env(VARIABLE, CHOSEN).arg("--config=weirgate.toml")).await;
    run(folder, "token --reset").await.gives(1, &["nothing was reset", VARIABLE]);

    drop(engines);
    first.run("token --reset").await.gives(3, &["until this node reaches PostgreSQL"]);
}
