//! A device's keys, and what is wrong with a JWT.

use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use jiff::Timestamp;
use maud::{Markup, html};
use weirgate_gateway::registry::{Credential, Detail};
use weirgate_gateway::{
    DevicePatch, DeviceView, NewCredential, Permission, Refusal, TokenCheck, TokenReport,
};

use crate::fields::Fields;
use crate::ui::format::{exact_time, relative};
use crate::ui::forms::{Form, field, public_key_field, text_area};
use crate::ui::icons;
use crate::ui::widgets::{Tone, badge, callout, card, empty, facts};
use crate::visit::{Done, Visit};

pub(super) fn show(visit: &Visit, view: &DeviceView) -> Markup {
    let (keys, may_edit) =
        (&view.device.settings.credentials, visit.may_in(Permission::UpdateDevice, &view.registry));
    let fields = html! {
        (public_key_field("RSA or P-256, in PEM."))
        (field("Expires", "Optional. At the start of this day, in UTC.", html! { input type="date" name="expires"; }))
    };
    let list = html! {
        @if keys.is_empty() { (empty(icons::KEY, "No keys", "Without one, it can connect only through a gateway.")) }
        ol.versions {
            @for key in keys {
                li {
                    div {
                        strong { (key.format) }
                        @match key.expires {
                            Some(time) if time <= visit.now => (badge(Tone::Bad, "Expired")),
                            Some(time) => span.muted { "Expires " (relative(time, visit.now)) },
                            None => span.muted { "Never expires" },
                        }
                        @if may_edit {
                            (Form::new("remove-key", "Remove").on(handle(key)).confirm("Remove this key?", "A connection that signed in with it is closed at once."))
                        }
                    }
                    pre.payload.pem { (key.pem.trim()) }
                }
            }
        }
    };
    let add =
        html! { @if may_edit { (Form::new("add-key", "Add key").dialog("Add key", "Add a key", fields)) } };
    let jwt = field(
        "JWT",
        "It is checked against this device's keys and the gateway's clock, and is not kept.",
        text_area("jwt", "", "eyJhbGciOi…"),
    );
    html! {
        div.columns {
            (card("Public keys", add, list))
            (card("What is wrong with this JWT?", "", Form::new("explain-jwt", "Explain").inline(jwt)))
        }
    }
}

pub(super) async fn add(visit: &Visit, name: &str, form: &Fields) -> Result<Done, Refusal> {
    let start_of =
        |day: &str| format!("{day}T00:00:00Z").parse().map(|time: Timestamp| time.as_microsecond());
    let expires = form.optional("expires").map(start_of).transpose();
    let expires = expires.map_err(|_| Refusal::invalid("The expiry", "must be a date such as 2030-01-31"))?;
    let mut keys: Vec<_> = current_keys(visit, name).await?.into_iter().map(unchanged).collect();
    keys.push(NewCredential { format: None, pem: form.text("key").replace('\r', ""), expires });
    replace_keys(visit, name, keys, "The key is added.").await
}

pub(super) async fn remove(visit: &Visit, name: &str, form: &Fields) -> Result<Done, Refusal> {
    let mut keys = current_keys(visit, name).await?;
    let position = keys.iter().position(|key| handle(key) == form.text("target"));
    keys.remove(position.ok_or_else(|| Refusal::NotFound("That key".into()))?);
    replace_keys(visit, name, keys.into_iter().map(unchanged).collect(), "The key is removed.").await
}

pub(super) async fn explain(visit: &Visit, name: &str, form: &Fields) -> Result<Done, Refusal> {
    let jwt = form.text("jwt");
    let jwt = jwt.strip_prefix("Bearer ").unwrap_or(jwt);
    let TokenReport { claims, checks } =
        visit.gateway.explain_token(&visit.caller, name, jwt.as_bytes()).await?;
    let time = |seconds: i64| {
        let time = seconds.saturating_mul(1_000_000);
        html! { (exact_time(time)) ", " (relative(time, visit.now)) }
    };
    let faults: Vec<_> =
        checks.iter().filter(|(_, outcome)| outcome.is_err()).map(|(check, _)| check).collect();
    let verdict = match faults[..] {
        [] => callout(Tone::Good, html! { "This JWT would be accepted." }),
        [TokenCheck::Standing(bridge)] => {
            callout(Tone::Warn, html! { "This JWT would be accepted, but not over " (bridge) "." })
        }
        _ => callout(Tone::Bad, html! { "This JWT would be refused." }),
    };
    Ok(Done::Answer(html! {
        (verdict)
        ul.checks {
            @for (check, outcome) in &checks {
                li.(if outcome.is_ok() { Tone::Good } else { Tone::Bad }) {
                    (if outcome.is_ok() { icons::CHECK } else { icons::CROSS })
                    div { strong { (check_label(*check)) } " " @match outcome { Ok(()) => span.muted { "passes" }, Err(fault) => p { (fault) } } }
                }
            }
        }
        @if let Some((algorithm, audience, validity)) = claims {
            (facts([
                ("Algorithm", html! { (algorithm) }),
                ("Audience", html! { code { (audience) } }),
                ("Issued", time(validity.issued_at)),
                ("Expires", time(validity.expires_at)),
            ]))
        }
    }))
}

fn check_label(check: TokenCheck) -> String {
    match check {
        TokenCheck::Form => "Form".into(),
        TokenCheck::Audience => "Audience".into(),
        TokenCheck::Times => "Times".into(),
        TokenCheck::Signature => "Signature".into(),
        TokenCheck::Standing(bridge) => format!("Access over {bridge}"),
    }
}

/// Names a key by what it is, since its position may have changed while the page was open.
fn handle(key: &Credential) -> String {
    format!("{}.{}", URL_SAFE_NO_PAD.encode(&key.pem), key.expires.unwrap_or_default())
}

fn unchanged(key: Credential) -> NewCredential {
    NewCredential { format: Some(key.format), pem: key.pem, expires: key.expires }
}

async fn current_keys(visit: &Visit, name: &str) -> Result<Vec<Credential>, Refusal> {
    let detail = Detail { settings: true, ..Detail::default() };
    Ok(visit.gateway.device(&visit.caller, name, detail).await?.device.settings.credentials)
}

async fn replace_keys(
    visit: &Visit,
    name: &str,
    keys: Vec<NewCredential>,
    notice: &str,
) -> Result<Done, Refusal> {
    let patch = DevicePatch { credentials: Some(keys), ..DevicePatch::default() };
    visit.gateway.update_device(&visit.caller, name, patch).await?;
    Ok(Done::saying(notice))
}
