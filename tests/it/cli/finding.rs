//! Finding the gateway, the project and the registry.

use rustix::process::Signal;

use super::*;

#[tokio::test]
async fn a_gateway_elsewhere_is_found_by_flags_or_variables() {
    let (mut server, elsewhere) = (Server::start().await, tempfile::tempdir().unwrap());
    let (here, port, token) = (elsewhere.path(), server.admin_port, server.token.clone());
    run(here, "registries list").await.gives(6, &["weirgate serve", "--endpoint"]);
    server.run(&format!("registries list --endpoint 127.0.0.1:{port}")).await.gives(2, &["needs --token"]);
    run(here, &format!("--endpoint 127.0.0.1:{port} --token {token} registries list"))
        .await
        .gives(0, &["fleet"]);

    run(here, &format!("health --endpoint 127.0.0.1:{port}")).await.gives(0, &["ok"]);
    let ca = run(here, &format!("ca --endpoint 127.0.0.1:{port} --token {token}")).await.ok();
    assert_eq!(ca, server.run("ca").await.ok());
    std::fs::write(here.join("ca.pem"), ca).unwrap();
    let variables = format!("WEIRGATE_ENDPOINT=https://localhost:{port} WEIRGATE_TOKEN={token}");
    shell(here, &format!("{variables} weirgate registries list --ca ca.pem")).await.gives(0, &["fleet"]);
    shell(here, &format!("{variables} weirgate registries list")).await.gives(6, &["--ca"]);
    assert!(!shell(here, &format!("{variables} weirgate registries --help")).await.ok().contains(&token));

    server.stop(Signal::TERM).await;
    server.run("registries list").await.gives(6, &["no gateway answers at http://127.0.0.1"]);
}

#[tokio::test]
async fn what_is_left_out_is_filled_in_only_where_one_thing_can_be_meant() {
    let server = Server::start().await;
    server.run("registries create barn --project other").await.ok();
    server.run("devices create pump").await.gives(2, &["--registry", REGISTRY, "registries/barn"]);
    server.run("devices create pump --registry barn").await.gives(0, &["projects/other/"]);
    server.run("why pump").await.gives(0, &["registries/barn/devices/pump"]);
    server.run("devices create pump --project farm").await.gives(0, &[REGISTRY]);
    server.run("devices delete pump").await.gives(2, &["--registry"]);
    server.run("devices list --registry shed").await.gives(4, &["weirgate registries create shed"]);
    server.run("quotas list").await.gives(2, &["--project: farm, other"]);
    server.run("quotas list --registry barn").await.ok();

    server.run("registries create north-1 --project abroad --region north").await.ok();
    server.run("registries create north-2 --project abroad").await.gives(0, &["locations/north/"]);
    server.run("registries create south-1 --project abroad --region south").await.ok();
    server.run("registries create third --project abroad").await.gives(2, &["--region: north, south"]);
    server.run("devices list --project fram").await.gives(4, &["no registry in project fram"]);
    server.run("quotas set events_per_project 5 --project fram").await.gives(0, &["no registry yet", "farm"]);
    server.run("tail --device pmup --registry barn").await.gives(4, &["pmup"]);
}

#[tokio::test]
async fn an_id_cannot_address_another_resource() {
    let server = Server::start().await;
    for id in ["..", "../../fleet", "''", REGISTRY] {
        server.run(&format!("devices delete {id}")).await.gives(2, &[]);
    }
    server.run("devices delete 'x?y#z'").await.gives(4, &["x?y#z"]);
    server.run("registries describe fleet").await.ok();
}

#[tokio::test]
async fn help_and_completions_need_no_gateway() {
    let folder = tempfile::tempdir().unwrap();
    run(folder.path(), "--help").await.gives(0, &["Exit codes"]);
    assert!(!run(folder.path(), "serve --help").await.gives(0, &["--data-dir"]).out.contains("--endpoint"));
    run(folder.path(), "devices lsit").await.gives(2, &["'list'"]);
    for shell in ["bash", "zsh", "fish", "powershell"] {
        run(folder.path(), &format!("completions {shell}")).await.gives(0, &["generate-key"]);
    }
}
