//! Named operator tokens.

use weirgate_registry::{Role, Token};

use crate::access::OWNER;
use crate::{Caller, Gateway, Permission, Refusal, names, new_secret, sha256};

const MAX_TOKENS: usize = 1_000;

impl Gateway {
    /// Gives the token and its secret, which cannot be had again.
    pub async fn create_token(
        &self,
        caller: &Caller,
        project: &str,
        name: &str,
        role: Role,
    ) -> Result<(Token, String), Refusal> {
        let create = async {
            caller.require(Permission::ManageTokens, project, None)?;
            names::check_place("The token's name", name)?;
            let tokens = self.operators.tokens_of(project);
            if name == OWNER || tokens.iter().any(|token| token.name == name) {
                return Err(Refusal::Exists(format!("The token {name}")));
            }
            if tokens.len() >= MAX_TOKENS {
                return Err(Refusal::Exhausted(format!(
                    "The project has {MAX_TOKENS} tokens. Revoke some first."
                )));
            }
            self.project_or_new(project).await?;
            let (secret, created) = (new_secret()?, self.clock.now().unix);
            let token = Token {
                project: project.to_owned(),
                name: name.to_owned(),
                role,
                sha256: sha256(secret.as_bytes()),
                created,
            };
            self.store.add_token(&token).await?;
            self.operators.add(token.clone());
            Ok((token, secret))
        };
        self.write(caller, "CreateToken", &format!("projects/{project}/tokens/{name}"), create).await
    }

    pub fn tokens(&self, caller: &Caller, project: &str) -> Result<Vec<Token>, Refusal> {
        self.allow(caller, Permission::ManageTokens, project, None)?;
        Ok(self.operators.tokens_of(project))
    }

    /// Also ends the streams and connections that the token has open.
    pub async fn revoke_token(&self, caller: &Caller, project: &str, name: &str) -> Result<(), Refusal> {
        let revoke = async {
            caller.require(Permission::ManageTokens, project, None)?;
            let token = self.operators.tokens_of(project).into_iter().find(|token| token.name == name);
            let token =
                token.ok_or_else(|| Refusal::NotFound(format!("The token {}", Refusal::quote(name))))?;
            self.store.delete_token(project, name).await?;
            self.operators.revoke(|hash, _| *hash == token.sha256);
            Ok(())
        };
        self.write(caller, "RevokeToken", &format!("projects/{project}/tokens/{name}"), revoke).await
    }
}
