//! From nothing to a first device.

use maud::html;
use weirgate_gateway::{Permission, Refusal};

use super::{registries, registry};
use crate::fields::Fields;
use crate::ui::forms::{Form, field, public_key_field, required_text};
use crate::ui::layout::{Page, Section};
use crate::ui::widgets::{card, heading, snippet};
use crate::visit::{Done, Visit};

const MAKE_KEY: &str = "openssl ecparam -genkey -name prime256v1 -noout -out device.key\n\
                        openssl ec -in device.key -pubout";

/// For an empty `project`, or for a new one.
pub(crate) fn show(visit: &Visit, project: Option<&str>) -> Page {
    let project = project.or(visit.caller.token().map(|token| token.project.as_str()));
    let fields = html! {
        div.row {
            (field("Project", "The audience of its JWTs.", required_text("project", project.unwrap_or("my-project"))))
            (field("Location", "Any name.", required_text("location", "local")))
            (field("Registry", "A group of devices.", required_text("registry", "fleet")))
            (field("Device id", "Starts with a letter.", required_text("id", "device-1")))
        }
        (public_key_field("What the second command printed. The private key stays on the device."))
    };
    let about = "Three steps, and its telemetry shows up here.";
    let content = html! {
        (heading(&[], "Connect your first device", about, html! {}))
        div.steps.stack {
            (card("Make a key", "", html! {
                p { "A device proves who it is by signing a JWT with a key of its own." }
                (snippet(MAKE_KEY))
            }))
            (card("Register the device", "", html! {
                @if visit.may(Permission::CreateRegistry) {
                    (Form::new("first-device", "Register device").inline(fields))
                } @else {
                    p { "Your token cannot create a registry. Ask someone with the editor role to do this step." }
                }
            }))
            (card("Connect", "", html! {
                p {
                    "The device's page then gives its address, its client id and a command that sends a first event. "
                    "Firmware written for Cloud IoT Core changes only its host name and its "
                    a href="/ca.pem" { "CA certificate" } "."
                }
                p.hint {
                    "Have a fleet already? " code { "weirgate import FILE" } " reads gcloud, EMQX and CSV exports. "
                    "To look around first, run " code { "weirgate serve --demo" } "."
                }
            }))
        }
    };
    Page::new(Section::Overview, "Connect your first device", content)
}

pub(crate) async fn submit(visit: &Visit, form: &Fields) -> Result<Done, Refusal> {
    if form.optional("key").is_none() {
        return Err(Refusal::invalid("The public key", "is needed, or the device could not sign in"));
    }
    let (project, location, id) = (form.text("project"), form.text("location"), form.text("registry"));
    // It is there already if an earlier attempt failed on the key.
    match registries::create(visit, project, location, id).await {
        Ok(_) | Err(Refusal::Exists(_)) => {}
        Err(refusal) => return Err(refusal),
    }
    registry::create_device(visit, &format!("projects/{project}/locations/{location}/registries/{id}"), form)
        .await
}
