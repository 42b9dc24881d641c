use super::*;

async fn check(contents: impl AsRef<[u8]>) -> Ran {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("weirgate.toml"), contents).unwrap();
    let ran = run(folder.path(), "config check weirgate.toml").await;
    assert!(!folder.path().join("data").exists());
    ran
}

#[tokio::test]
async fn the_example_names_every_setting_at_its_default() {
    let folder = tempfile::tempdir().unwrap();
    let (example, defaults) = (run(folder.path(), "config example").await.ok(), check("").await.ok());
    let uncommented: Vec<_> = example
        .lines()
        .map(|line| line.strip_prefix('#').filter(|it| !it.starts_with(' ')).unwrap_or(line))
        .collect();
    assert_eq!(check(uncommented.join("\n")).await.ok(), defaults);
    defaults.lines().for_each(|line| assert!(uncommented.contains(&line), "the example lacks {line}"));

    let help = run(folder.path(), "serve --help").await.ok();
    let flags: Vec<_> =
        help.lines().filter_map(|line| line.trim().strip_prefix("--")?.split(' ').next()).collect();
    assert!(flags.contains(&"mqtt-listen"));
    for flag in flags.into_iter().filter(|flag| *flag != "config") {
        // The keys of a cluster have no default.
        let line =
            flag.strip_prefix("cluster-").map_or(format!("\n#{flag} = "), |key| format!("\n#   {key} = "));
        assert!(example.contains(&line.replace('-', "_")), "the example lacks {flag}");
    }
}

#[tokio::test]
async fn a_file_reads_the_same_however_it_was_saved_and_what_check_prints_is_one_too() {
    let file =
        "hostname = [\"iot.example\"]\n[quotas]\nevents_per_project = { limit = 5, action = \"throttle\" }\n";
    let clean = check(file).await.gives(0, &["iot.example", "throttle"]).out;
    let retyped = file.replace("hostname", "HostName").replace("events_per_project", "events-per-project");
    for saved in [utf16(file), format!("\u{feff}{file}").into(), retyped.into(), clean.clone().into()] {
        assert_eq!(check(saved).await.ok(), clean);
    }
}

#[tokio::test]
async fn a_fault_is_named() {
    check("mqtt_lisen = 1").await.gives(1, &["weirgate.toml", "mqtt_lisen", "unknown key"]);
    check("\n\nhostname = iot.example").await.gives(1, &["line 3"]);
    check("[quotas]\nevent_bytes = \"1 MB\"").await.gives(1, &["event_bytes", "no unit"]);
}

#[tokio::test]
async fn the_open_file_limit_is_raised_and_a_low_one_is_reported() {
    let folder = folder_with_config("[quotas]\nmqtt_connections_per_project = 500");
    let under = async |limits: &str| {
        shell(folder.path(), &format!("{limits}; weirgate config check weirgate.toml")).await
    };
    assert!(!under("ulimit -Sn 100; ulimit -Hn 1000").await.gives(0, &[]).err.contains("open-file"));
    under("ulimit -n 400").await.gives(0, &["open-file limit of this shell, 400"]);
}
