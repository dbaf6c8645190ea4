//! Vault's JWT auth, and reading a secret.

use serde_json::{Value, json};

use crate::{Result, Server, Token};

/// A session with Vault. It has no `Debug`, so that its token gets into no log.
pub struct Vault {
    server: Server,
    token: String,
}

impl Vault {
    /// Logs in as `role` of the JWT auth method that is mounted at `auth`, usually `jwt`.
    pub fn log_in(server: &Server, auth: &str, role: &str, token: &Token) -> Result<Self> {
        let path = format!("/v1/auth/{}/login", auth.trim_matches('/'));
        let body = json!({ "role": role, "jwt": token.expose() });
        let answer = server.confidential()?.ask(&path, None, Some(body))?;
        let token = answer["auth"]["client_token"].as_str().ok_or("Vault gave no token")?;
        Ok(Self { server: server.clone(), token: token.into() })
    }

    /// The `data` of what is at a path of Vault's API, such as `secret/data/payments`.
    pub fn read(&self, path: &str) -> Result<Value> {
        let path = format!("/v1/{}", path.trim_start_matches('/'));
        let mut answer = self.server.ask(&path, Some(&self.token), None)?;
        Ok(answer.get_mut("data").ok_or("Vault's answer has no data")?.take())
    }

    /// One text of a secret, in either version of the KV engine or in another.
    pub fn field(&self, path: &str, name: &str) -> Result<String> {
        let data = self.read(path)?;
        let fields = if data["metadata"].is_object() { &data["data"] } else { &data };
        let text = fields[name].as_str().map(String::from);
        Ok(text.ok_or_else(|| format!("the secret {path:?} has no text named {name:?}"))?)
    }
}
