//! Who may call: the bearer token, and the rule that remote callers need one.

use hyper::HeaderMap;
use hyper::header::AUTHORIZATION;
use sha2::{Digest, Sha256};

use queuellm_base::api_error::{ApiError, Kind};
use queuellm_base::error::{Result, bad_input};
use queuellm_config::ServerSettings;

pub struct Access {
    /// Digests are compared, so that timing shows neither the token's bytes nor its length.
    token_digest: Option<[u8; 32]>,
}

impl Access {
    pub fn new(settings: &ServerSettings) -> Result<Self> {
        let token = settings.read_token()?;
        match settings.addresses().find(|address| address.is_remote()) {
            Some(remote) if token.is_none() && !settings.allow_unauthenticated_remote => {
                Err(bad_input!(
                    "{remote} is beyond loopback, and no token is set: give --token-file, or \
                     --allow-unauthenticated-remote to let anyone in"
                ))
            }
            _ => Ok(Self { token_digest: token.map(|token| Sha256::digest(token.0).into()) }),
        }
    }

    pub fn is_open(&self) -> bool {
        self.token_digest.is_none()
    }

    pub fn check(&self, headers: &HeaderMap) -> Result<(), ApiError> {
        let Some(expected) = &self.token_digest else { return Ok(()) };
        let header = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok());
        // Anthropic's clients send the token in a header of their own.
        let key = headers.get("x-api-key").and_then(|value| value.to_str().ok());
        let token = match (header.and_then(|value| value.split_once(' ')), key) {
            (Some((scheme, token)), _) if scheme.eq_ignore_ascii_case("bearer") => token.trim(),
            (_, Some(key)) => key.trim(),
            _ => return Err(Kind::Unauthenticated.error("send `authorization: Bearer TOKEN`")),
        };
        let given = Sha256::digest(token);
        let difference = (given.iter().zip(expected))
            .fold(0, |difference, (a, b)| std::hint::black_box(difference | (a ^ b)));
        if difference != 0 {
            return Err(Kind::Unauthenticated.error("the bearer token is wrong"));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use queuellm_config::Token;

    #[test]
    fn a_remote_address_needs_a_token_or_an_explicit_setting() {
        let remote = ServerSettings { listen: "0.0.0.0:1".parse().unwrap(), ..Default::default() };
        let refusal = Access::new(&remote).err().unwrap().to_string();
        assert!(refusal.contains("--allow-unauthenticated-remote"), "{refusal}");
        let http = ServerSettings { http: Some(remote.listen.clone()), ..Default::default() };
        assert_eq!(Access::new(&http).err().unwrap().to_string(), refusal);
        let with_token =
            |token: &str| ServerSettings { token: Some(Token(token.into())), ..remote.clone() };
        assert!(Access::new(&with_token("secret")).is_ok());
        assert!(Access::new(&with_token(" \n")).is_err());
        assert!(Access::new(&with_token("two words")).is_err());
        assert!(
            Access::new(&ServerSettings { allow_unauthenticated_remote: true, ..remote }).is_ok()
        );
    }
}
