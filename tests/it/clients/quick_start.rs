//! The README's quick start, word for word, with the binary and with the container.

use std::path::Path;

use super::*;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn quick_start() -> String {
    let readme = std::fs::read_to_string(Path::new(ROOT).join("README.md")).unwrap();
    readme.split_once("<!-- quick start -->\n```sh\n").unwrap().1.split_once("```").unwrap().0.to_owned()
}

async fn shell(folder: &Path, script: &str) -> String {
    let mut command = Command::new("bash");
    command.args(["-euo", "pipefail", "-c", script]).current_dir(folder).stdin(Stdio::null());
    command
        .env("COMPOSE_FILE", Path::new(ROOT).join("docker-compose.yml"))
        .env("BUILDER", "weirgate-builder");
    let output =
        command.env("COMPOSE_PROJECT_NAME", "weirgate-test").env("no_proxy", "*").output().await.unwrap();
    let [printed, errors] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    assert!(output.status.success(), "{script}\n{printed}\n{errors}");
    printed
}

fn assert_read_back(output: &str) {
    for expected in
        [&base64("over MQTT"), &base64("over HTTP"), r#""deviceRegistryId":"fleet""#, "Connected."]
    {
        assert!(output.contains(expected), "{expected} is not in {output}");
    }
}

#[tokio::test]
#[ignore = "needs openssl, mosquitto-clients and curl"]
async fn the_quick_start_works_with_the_binary() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("weirgate.toml"), "").unwrap();
    let server = Server::in_folder(folder).await;
    let steps = quick_start()
        .replace("-p 8883", &format!("-p {}", server.mqtt.port))
        .replace("localhost:8443", &format!("localhost:{}", server.http.port));
    let script = format!("weirgate() {{ '{}' \"$@\"; }}\n{steps}", env!("CARGO_BIN_EXE_weirgate"));
    assert_read_back(&shell(server.folder.path(), &script).await);
}

#[tokio::test]
#[ignore = "needs docker-compose, the image that .ci/builder-image makes, and the ports 8883, 8443 and 8080"]
async fn the_container_runs_the_quick_start_and_keeps_its_data() {
    let folder = tempfile::tempdir().unwrap();
    let script = r#"
        trap 'docker-compose down --volumes' EXIT
        weirgate() { docker-compose exec -T weirgate weirgate "$@"; }
        inspect() { docker inspect --format "$1" "$(docker-compose ps -q)"; }
        start() {
            docker-compose up -d "$@" >&2
            for _ in $(seq 300); do [ "$(inspect '{{.State.Health.Status}}')" = healthy ] && return; sleep 0.2; done
            return 1
        }
        start --build
        QUICK_START
        # Only an optimized build is that small.
        [ "${PROFILE:-}" = quick ] || [ "$(docker image inspect --format '{{.Size}}' weirgate)" -lt 30000000 ]
        [ "$(inspect '{{.Config.User}}')" = 65532:65532 ]
        [ "$(docker-compose port weirgate 8080)" = 127.0.0.1:8080 ]

        # Large writes to the registry need no folder for temporary files, which the image lacks.
        row="pump-%s,\"$(openssl pkey -in pump.pem -pubout)\"\n"
        (echo id,public_key; printf "$row" $(seq 20000 | shuf)) | weirgate import - --registry fleet

        # The lines that it prints at the start work as they are.
        docker logs "$(docker-compose ps -q)" 2>/dev/null > banner
        eval "$(grep -m1 TOKEN= banner)"
        eval "$(grep -m1 'weirgate ca' banner)"
        docker-compose stop
        [ "$(inspect '{{.State.ExitCode}}')" = 0 ]
        docker-compose down
        start
        curl -sSf -H "authorization: Bearer $TOKEN" http://localhost:8080/v1/$DEVICE/connection
        curl -sSf --cacert ca.pem -H "authorization: Bearer $JWT" https://localhost:8443/v1/$DEVICE/config
    "#;
    assert_read_back(&shell(folder.path(), &script.replace("QUICK_START", &quick_start())).await);
}

#[tokio::test]
#[ignore = "needs docker-compose, the images that .ci/builder-image and .ci/engine-images make, and the ports 8883, 8443 and 8080"]
async fn the_containers_of_a_cluster_run_the_quick_start_and_outlast_a_node() {
    let folder = tempfile::tempdir().unwrap();
    let script = r#"
        export COMPOSE_FILE=$(dirname "$COMPOSE_FILE")/packaging/cluster/docker-compose.yml CLUSTER_PASSWORD=0123abc
        export NATS_IMAGE=weirgate-nats NATS_CONFIG=nats.conf POSTGRES_IMAGE=weirgate-postgres HAPROXY_IMAGE=weirgate-haproxy
        trap 'docker-compose logs --tail 10 >&2; docker-compose down --volumes --timeout 1' EXIT
        weirgate() { docker-compose exec -T node2 weirgate "$@"; }
        retry() { for _ in $(seq 60); do "$@" && return; sleep 1; done; return 1; }
        docker-compose build node1 >&2
        docker-compose up -d >&2
        for node in node1 node2 node3; do retry docker-compose exec -T $node weirgate health; done
        retry curl -sSf http://localhost:8080/readyz
        QUICK_START

        docker-compose kill node1 nats3
        for _ in 1 2 3; do
            retry timeout 15 mosquitto_pub -h localhost -p 8883 --cafile ca.pem -i $DEVICE -u unused -P $JWT \
                -q 1 -t /devices/pump/events -m 'after'
        done
        has_it() { weirgate subscriptions pull reader --auto-ack --json | grep YWZ0ZXI=; }
        retry has_it
    "#;
    assert_read_back(&shell(folder.path(), &script.replace("QUICK_START", &quick_start())).await);
}
