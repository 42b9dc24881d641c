use super::*;

#[tokio::test]
async fn a_simulated_fleet_reports_its_latency_and_stays_apart_from_the_real_one() {
    let server = Server::start().await;
    for protocol in ["mqtt", "mqtt5", "http"] {
        let words =
            format!("simulate --devices 3 --rate 20 --size 64 --duration 500ms --protocol {protocol} --json");
        let summary = server.run(&words).await.json();
        assert_eq!((&summary["connected"], &summary["acknowledged"]), (&json!(3), &summary["sent"]));
        assert!(summary["latencyMs"]["p99"].as_f64().unwrap() > 0.0);
    }
    assert_eq!(server.drain("events").await, [] as [Value; 0]);
    // The simulation's project does not make a command ask which one is meant.
    server.run("devices create pump").await.gives(0, &[REGISTRY]);
    server.run("devices list --project simulation").await.gives(0, &["sim-2"]);
}

#[tokio::test]
async fn a_simulation_that_meets_a_quota_says_which() {
    let server = Server::with_config("[quotas]\nevents_per_project = 1\ndevices_per_project = 3").await;
    let report = ["weirgate quotas set events_per_project", "1 of", "not all was acknowledged"];
    server.run("simulate -n 3 --rate 20 --duration 1s --protocol http").await.gives(3, &report);
    server.run("simulate -n 4").await.gives(7, &["weirgate quotas set devices_per_project 4"]);
}
