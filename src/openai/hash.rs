//! The hash that tells a repeated request from a different one.

use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

use super::CompletionRequest;
use queuellm_engine::{Prompt, changed_members};

/// The order in which stored hashes have their settings, with the values that they have for defaults.
/// It never changes, and does not limit what is hashed: any other setting follows these.
const STORED_LAYOUT: &str = r#"{
    "url": null, "n": null, "max_tokens": null, "temperature": null, "top_k": null, "top_p": null,
    "min_p": null, "repetition_penalty": null, "presence_penalty": null, "frequency_penalty": null,
    "seed": null, "stop": [], "ignore_eos": false, "logprobs": null, "echo": false,
    "return_token_ids": false, "grammar_id": null, "thinking": null, "thinking_budget": null,
    "continue_final_message": null, "add_generation_prompt": null, "date": null,
    "format_description": null
}"#;

impl CompletionRequest {
    /// Covers all that decides the answer, however the body was spelled. Batch outputs store it.
    pub fn hash(&self, grammar_id: Option<&str>) -> [u8; 32] {
        let mut members = self.request.params.changed_members();
        members.extend(changed_members(self));
        members.insert("url".into(), json!(self.api.path()));
        members.insert("grammar_id".into(), json!(grammar_id));
        members.extend(self.request.rank.iter().map(|rank| ("rank".into(), json!(rank))));
        // As in a plain completion's body, `logprobs` is a count, and `echo` extends it to the prompt.
        if let Some(logprobs) = members.get_mut("logprobs") {
            *logprobs = json!(self.request.params.top_logprobs);
            members.remove("top_logprobs");
            members.retain(|name, _| !(self.echo && name == "prompt_logprobs"));
        }

        let mut hash = Sha256::new().chain_update(settings_text(members));
        let mut add = |tag: &str, bytes: &[u8]| {
            hash.update(format!("{tag} {}\n", bytes.len()));
            hash.update(bytes);
        };
        for candidate in self.request.rank.iter().flat_map(|rank| rank.candidates.iter()) {
            add("candidate", candidate.as_bytes());
        }
        for prompt in &self.prompts {
            match prompt {
                Prompt::Raw(text) => add("text", text.as_bytes()),
                Prompt::Tokens(tokens) => {
                    add("tokens", &Vec::from_iter(tokens.iter().flat_map(|id| id.to_le_bytes())));
                }
                Prompt::Chat(messages) => {
                    for message in messages {
                        add(&message.role, message.content.as_bytes());
                        for (name, value) in changed_members(message) {
                            match value {
                                _ if name == "role" || name == "content" => {}
                                Value::String(text) => add(&name, text.as_bytes()),
                                other => add(&name, other.to_string().as_bytes()),
                            }
                        }
                    }
                }
            }
        }
        hash.finalize().into()
    }
}

fn settings_text(members: impl IntoIterator<Item = (String, Value)>) -> String {
    let mut settings: Map<_, _> = serde_json::from_str(STORED_LAYOUT).unwrap_or_default();
    settings.extend(members);
    settings.retain(|_, value| !value.is_null());
    Value::Object(settings).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Default, serde::Serialize)]
    struct Later {
        min_tokens: u32,
        seed: Option<u64>,
    }

    #[test]
    fn a_later_setting_changes_the_hashed_text_only_when_it_is_set() {
        let text =
            |min_tokens| settings_text(changed_members(&Later { min_tokens, seed: Some(0) }));
        let stored =
            r#"{"seed":0,"stop":[],"ignore_eos":false,"echo":false,"return_token_ids":false"#;
        assert_eq!(
            [text(0), text(2)],
            ["}", r#","min_tokens":2}"#].map(|end| [stored, end].concat())
        );
    }
}
