use anyhow::Result;
use clap::Subcommand;
use serde_json::{Value, json};

use crate::output::{cells, note, str_of};
use crate::remote::Remote;

#[derive(Subcommand)]
pub(crate) enum Verb {
    /// Make a token for one project, and print its secret
    Create {
        name: String,
        /// viewer, deviceController, provisioner, editor, admin, subscriber, limitChecker or roles/monitoring.viewer
        #[arg(long)]
        role: String,
    },
    /// List the tokens of a project
    List,
    /// Revoke a token, which also ends whatever it has open
    #[command(visible_alias = "revoke")]
    Delete { name: String },
}

impl Verb {
    pub(super) async fn run(self, remote: &Remote) -> Result<()> {
        match self {
            Self::Create { name, role } => {
                let project = remote.project().await?;
                let token = remote.post(&project, "/tokens", json!({ "name": name, "role": role })).await?;
                note(format_args!(
                    "It has {} in {project}. Its secret cannot be shown again.",
                    str_of(&token["role"])
                ));
                Ok(remote.out.done(&token, str_of(&token["token"]))?)
            }
            Self::List => {
                let row = |token: &Value| cells(token, &["/name", "/role", "/createTime"]);
                let table = remote.out.table("NAME\tROLE\tCREATED", &row);
                remote.list((&remote.project().await?, "/tokens"), "tokens", None, table).await
            }
            Self::Delete { name } => remote.delete(&remote.in_project("tokens", &name).await?).await,
        }
    }
}
