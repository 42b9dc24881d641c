//! The console in a real browser, with its script and its content security policy in force.

use std::process::Stdio;
use std::time::{Duration, Instant};

use fantoccini::elements::Element;
use fantoccini::key::Key;
use fantoccini::{ClientBuilder, Locator};
use hyper_util::client::legacy::connect::HttpConnector;
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::{AsyncBufReadExt as _, BufReader};
use tokio::process::{Child, Command};

use super::PUMP;
use crate::harness::*;

struct Browser {
    client: fantoccini::Client,
    driver: Child,
    _profile: tempfile::TempDir,
}

impl Browser {
    /// Opens the pump's page, by way of the sign-in page.
    async fn at_the_pump(server: &Server, token: &str) -> Self {
        let (profile, mut command) = (tempfile::tempdir().unwrap(), Command::new("chromedriver"));
        command.arg("--port=0").env("TMPDIR", profile.path()).process_group(0).kill_on_drop(true);
        let mut driver = command.stdout(Stdio::piped()).spawn().expect("chromedriver is not installed");
        let mut lines = BufReader::new(driver.stdout.as_mut().unwrap()).lines();
        let port = loop {
            let line = within(lines.next_line()).await.unwrap().expect("chromedriver did not start");
            if let Some((_, port)) = line.split_once("started successfully on port ") {
                break port.trim_end_matches('.').to_owned();
            }
        };
        let arguments = [
            "--headless=new",
            "--no-sandbox",
            "--disable-dev-shm-usage",
            "--no-proxy-server",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
            "--window-size=1280,900",
        ];
        let mut builder = ClientBuilder::new(HttpConnector::new());
        builder.capabilities(
            [("goog:chromeOptions".into(), json!({ "args": arguments }))].into_iter().collect(),
        );
        let client = builder.connect(&format!("http://127.0.0.1:{port}")).await.unwrap();
        let browser = Self { client, driver, _profile: profile };
        browser.client.goto(&format!("http://127.0.0.1:{}{PUMP}", server.admin_port)).await.unwrap();
        browser.type_in("[name=token]", &format!("{token}{}", Key::Enter)).await;
        browser.sees("h1", "pump").await;
        browser
    }

    async fn find(&self, selector: &str) -> Element {
        eventually(async || self.client.find(Locator::Css(selector)).await.ok()).await
    }

    async fn click(&self, selector: &str) {
        self.find(selector).await.click().await.unwrap();
    }

    async fn type_in(&self, selector: &str, keys: &str) {
        self.find(selector).await.send_keys(keys).await.unwrap();
    }

    /// Waits until the first element that fits `selector` holds `text`.
    async fn sees(&self, selector: &str, text: &str) {
        println!("waiting for {text:?} in {selector}");
        let script = "return document.querySelector(arguments[0])?.textContent";
        let read = async || self.client.execute(script, vec![json!(selector)]).await.ok();
        eventually(async || read().await?.as_str()?.contains(text).then_some(())).await
    }
}

impl Drop for Browser {
    /// Chromium is in the driver's process group, and would outlive it.
    fn drop(&mut self) {
        let group = self.driver.id().and_then(|id| Pid::from_raw(id as i32));
        group.map(|group| kill_process_group(group, Signal::KILL));
    }
}

#[tokio::test]
#[ignore = "needs chromium and chromedriver"]
async fn a_limit_added_on_the_limits_tab_refuses_a_connected_device_and_the_console_says_why() {
    let server = Server::start().await;
    let mut mqtt = server.device("pump").await.mqtt().await;
    let browser = Browser::at_the_pump(&server, &server.token).await;
    browser.sees("#status", "Online").await;

    browser.click(".tabs a[href$='/limits']").await;
    browser.sees("#limits", "No custom limits").await;
    browser.click(".section-title [data-opens]").await;
    browser.type_in("dialog[open] [name=limit]", "3").await;
    browser.find("dialog[open] [name=window]").await.select_by_value("hour").await.unwrap();
    let submit = browser.find("dialog[open] [type=submit]").await;

    // The device keeps sending, well within the built-in quotas, until it is dropped.
    let refused = async {
        let (event, mut pace) = (
            mqtt.version.publish("/devices/pump/events", Some(1), b"21.5"),
            tokio::time::interval(Duration::from_millis(50)),
        );
        let mut accepted = 0;
        while let Some(Packet::PubAck { .. }) = mqtt.exchange(&event).await {
            accepted += 1;
            pace.tick().await;
        }
        (accepted, Instant::now())
    };
    let clicked = Instant::now();
    let ((accepted, refused), click) = tokio::join!(within(refused), submit.click());
    click.unwrap();
    println!("refused {:?} after the click", refused - clicked);
    assert!(refused - clicked < Duration::from_secs(2), "{:?}", refused - clicked);

    browser.sees("#limits .now", "3 / 3").await;
    browser.sees("#limits .chart .key.limit", "Limit 3").await;
    browser.sees("#limits .chart svg", &format!(": {accepted} requests")).await;
    browser.sees("#limits .chart rect.refused", "1 refusal").await;
    assert!(browser.find("#limits .chart rect.bar").await.rectangle().await.unwrap().3 > 10.0);

    browser.click(".tabs a").await;
    browser.sees("#status", "Offline").await;
    browser.sees("#standing", "Limit limit-1 exceeded: at most 3 requests per hour per agent.").await;
}

#[tokio::test]
#[ignore = "needs chromium and chromedriver"]
async fn a_page_follows_its_device_shows_payloads_as_text_and_closes_when_the_token_is_revoked() {
    let server = Server::start().await;
    let pump = server.device("pump").await;
    let browser = Browser::at_the_pump(&server, &server.token_for("editor", "editor").await).await;
    assert_eq!(browser.client.execute("return document.cookie", vec![]).await.unwrap(), "");

    browser.sees("#feed-status", "Listening").await;
    let mut mqtt = pump.mqtt().await;
    mqtt.publish_acknowledged("/devices/pump/events", b"<b>21.5</b>").await;
    browser.sees("#feed pre", "<b>21.5</b>").await;
    browser.sees("#status", "Online").await;

    browser.click(".tabs a[href$='/commands']").await;
    browser.type_in("[name=data]", "flush").await;
    browser.type_in("[name=subfolder]", &Key::Enter.to_string()).await;
    browser.sees("[data-operation=send-command] output", "is not subscribed").await;
    mqtt.subscribe("/devices/pump/commands/#", 0).await;
    browser.click("[data-operation=send-command] [type=submit]").await;
    assert_eq!(mqtt.message().await.payload, "flush");

    server.admin.delete("projects/farm/tokens/editor").await.unwrap();
    browser.sees("h1", "Sign in").await;
}
