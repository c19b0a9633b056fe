//! The parameters of a request, declared once.
//!
//! A request and its job embed [`Params`], a journal stores it, and a hash covers its serialised members.
//! So a new parameter needs a field here, and a line in each wire format that offers it. At its default
//! it must ask for what a request without it got: journals and hashes that lack it then stay valid.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::ToolChoice;
use queuellm_text::date::Date;
use queuellm_text::{TokenId, Tool};

/// All that decides an answer, beside the prompt and the grammar. Journals and stored hashes hold the
/// serialised names, so those never change.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Params {
    /// Zero only scores the prompt. Unset, a conversation runs to its end or to the context's.
    pub max_tokens: Option<u32>,
    #[serde(rename = "sampler")]
    pub sampling: SamplingOptions,
    pub stop: Vec<String>,
    pub ignore_eos: bool,
    /// Tokens that end the answer, and are left out of its text.
    #[serde(skip_serializing_if = "is_default")]
    pub stop_token_ids: Vec<TokenId>,
    /// No end token, stop token or stop string counts among this many first tokens.
    #[serde(skip_serializing_if = "is_default")]
    pub min_tokens: u32,
    /// What is added to the logits of some tokens, in the order of their ids.
    #[serde(skip_serializing_if = "is_default")]
    pub logit_bias: Vec<(TokenId, f32)>,
    /// Under a grammar, choose a token at a time, and never weigh whole terms.
    #[serde(skip_serializing_if = "is_default")]
    pub plain_masking: bool,
    /// Report each output token's log-probability.
    pub logprobs: bool,
    /// Report this many likeliest tokens beside each scored one. Implies `logprobs`.
    pub top_logprobs: u32,
    /// Score the prompt's tokens, from the second on.
    pub prompt_logprobs: bool,
    /// What a chat template takes for today. Once resolved, it is set only if the template shows it.
    #[serde(skip_serializing_if = "is_default")]
    pub date: Option<Date>,
    /// Empty once resolved, since the prompt's tokens then hold its effect.
    #[serde(skip_serializing_if = "is_default")]
    pub chat: ChatRequest,
}

/// A field that is not set takes the model's default, or else the one that changes nothing.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SamplingOptions {
    /// Zero is greedy.
    pub temperature: Option<f32>,
    /// Zero turns it off.
    pub top_k: Option<u32>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    /// Applies to tokens of the prompt and the output.
    pub repetition_penalty: Option<f32>,
    /// Applies to tokens of the output.
    pub presence_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
    /// Drawn at random if not set.
    pub seed: Option<u64>,
    /// The request is one of several for the same prompt, which should not all be alike.
    #[serde(skip_serializing_if = "is_default")]
    pub has_siblings: bool,
}

impl SamplingOptions {
    /// With those of `defaults` where it has none.
    pub fn or(&self, defaults: &Self) -> Self {
        Self {
            temperature: self.temperature.or(defaults.temperature),
            top_k: self.top_k.or(defaults.top_k),
            top_p: self.top_p.or(defaults.top_p),
            min_p: self.min_p.or(defaults.min_p),
            repetition_penalty: self.repetition_penalty.or(defaults.repetition_penalty),
            presence_penalty: self.presence_penalty.or(defaults.presence_penalty),
            frequency_penalty: self.frequency_penalty.or(defaults.frequency_penalty),
            ..self.clone()
        }
    }
}

/// What applies only to a conversation.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ChatRequest {
    /// Switches a reasoning model's thinking. Unset, the template decides.
    pub thinking: Option<bool>,
    /// With neither of these set, a last message that is the assistant's is continued, and any other
    /// is answered.
    pub continue_final_message: Option<bool>,
    pub add_generation_prompt: Option<bool>,
    /// Says what the answer's JSON is for, beside its schema's own descriptions.
    pub format_description: Option<String>,
    pub tools: Vec<Tool>,
    pub tool_choice: ToolChoice,
    /// Unset, a reply may have several calls if the model's syntax allows that.
    pub parallel_tool_calls: Option<bool>,
    /// `none` switches thinking off. One of [`queuellm_text::EFFORTS`] switches it on, unless
    /// `thinking` is set, and goes to the template.
    pub reasoning_effort: Option<String>,
    /// More variables for the template, each as JSON text.
    pub template_variables: BTreeMap<String, String>,
}

impl ChatRequest {
    /// Whether its effort switches thinking on.
    pub fn asks_for_effort(&self) -> bool {
        self.thinking != Some(false)
            && self.reasoning_effort.as_ref().is_some_and(|it| it != "none")
    }
}

pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// The serialised members of a struct that are not at their defaults, by name. Hashes are made of these,
/// so a new field counts as soon as it is set, and changes no hash until then.
pub fn changed_members<T: Serialize + Default>(value: &T) -> BTreeMap<String, Value> {
    let [value, default] = [value, &T::default()].map(|it| serde_json::json!(it));
    let Value::Object(members) = value else { return BTreeMap::new() };
    members.into_iter().filter(|(name, member)| *member != default[name]).collect()
}

impl Params {
    /// As [`changed_members`], with the members of its groups in place of the groups.
    pub fn changed_members(&self) -> BTreeMap<String, Value> {
        let mut members = changed_members(self);
        members.retain(|name, _| !["sampler", "chat"].contains(&name.as_str()));
        members.extend(changed_members(&self.sampling));
        members.extend(changed_members(&self.chat));
        members
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// [`Params`] as a later version may have it.
    #[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
    #[serde(default)]
    struct Later {
        beams: u32,
        #[serde(flatten)]
        today: Params,
        weights: BTreeMap<String, f32>,
        effort: Option<String>,
    }

    #[test]
    fn a_later_field_counts_only_when_it_is_set() {
        let today = Params { max_tokens: Some(0), stop: vec!["a".into()], ..Params::default() };
        assert_eq!(json!(changed_members(&today)), json!({"max_tokens": 0, "stop": ["a"]}));
        let journalled = serde_json::to_string(&today).unwrap();
        let mut later: Later = serde_json::from_str(&journalled).unwrap();
        assert_eq!(later, Later { today: today.clone(), ..Later::default() });
        assert_eq!(changed_members(&later), changed_members(&today));
        later.beams = 1;
        assert_eq!(changed_members(&later)["beams"], 1);
    }

    /// Otherwise one would hide the other from a hash.
    #[test]
    fn no_two_members_share_a_name() {
        let params = Params { date: Some(Date::ZERO), ..Params::default() };
        let sampling = SamplingOptions { has_siblings: true, ..SamplingOptions::default() };
        let groups = [json!(params), json!(sampling), json!(params.chat)];
        let mut names = Vec::from_iter(groups.iter().flat_map(|it| it.as_object().unwrap().keys()));
        names.sort();
        assert!(names.len() > 20 && names.is_sorted_by(|a, b| a < b), "{names:?}");
    }
}
