//! The hash that tells a repeated durable request from a different one with the same id.
//!
//! It covers the whole message but for the fields that are named here as not counting. Protobuf leaves
//! out a field that is not set, so a new one changes no hash that a journal has stored.

use std::mem::take;

use prost::Message as _;
use sha2::{Digest, Sha256};

use super::proto::{ChatMessage, ConstrainRequest, GenerateRequest, Sampling};
use queuellm_base::show::hex;

/// `constrained` is Constrain's message without its request, and with its grammar's name resolved.
/// `request` is taken apart and put together again, since a copy would need memory.
pub fn of(request: &mut GenerateRequest, constrained: Option<&ConstrainRequest>) -> String {
    let mut hash = Sha256::new();
    let mut add = |tag: &str, bytes: &[u8]| {
        hash.update(format!("{tag} {}\n", bytes.len()));
        hash.update(bytes);
    };
    let (prompt, mut messages) = (request.prompt.take(), take(&mut request.messages));
    let (token_ids, stop) = (take(&mut request.token_ids), take(&mut request.stop));
    let options = GenerateRequest {
        request_id: String::new(),
        durable: false,
        resume_from: 0,
        priority: 0,
        caller: String::new(),
        keep_prefix: false,
        store: None,
        sampling: request.sampling.filter(|sampling| *sampling != Sampling::default()),
        ..request.clone()
    };
    add("options", &options.encode_to_vec());
    prompt.iter().for_each(|text| add("prompt", text.as_bytes()));
    for message in &mut messages {
        let texts = (take(&mut message.role), take(&mut message.content), message.name.take());
        add("role", texts.0.as_bytes());
        add("content", texts.1.as_bytes());
        texts.2.iter().for_each(|name| add("name", name.as_bytes()));
        if *message != ChatMessage::default() {
            add("message", &message.encode_to_vec());
        }
        (message.role, message.content, message.name) = texts;
    }
    token_ids.iter().for_each(|id| add("token", &id.to_le_bytes()));
    stop.iter().for_each(|stop| add("stop", stop.as_bytes()));
    if let Some(mut rest) = constrained.cloned() {
        add("grammar", take(&mut rest.grammar).as_bytes());
        add("thinking_budget", &take(&mut rest.thinking_budget).to_le_bytes());
        rest.grammar_id.clear();
        if rest != ConstrainRequest::default() {
            add("constrain", &rest.encode_to_vec());
        }
    }
    (request.prompt, request.messages) = (prompt, messages);
    (request.token_ids, request.stop) = (token_ids, stop);
    hex(&hash.finalize())
}

#[cfg(test)]
mod tests {
    use prost::encoding::{WireType, encode_key};

    use super::*;

    /// It finds the fields by their numbers, so it covers those that are added later.
    #[test]
    fn every_field_counts_but_those_that_cannot_change_the_answer() {
        let plain = of(&mut GenerateRequest::default(), None);
        let mut ignored = Vec::new();
        for number in 1..100 {
            let payloads: [(_, &[u8]); 4] = [
                (WireType::Varint, &[1]),
                (WireType::ThirtyTwoBit, &[0, 0, 0, 1]),
                // As a text, a list of numbers, or a message whose third field is 1 or first is empty.
                (WireType::LengthDelimited, if number == 5 { &[2, 24, 1] } else { &[2, 10, 0] }),
                // As an entry of a map from numbers.
                (WireType::LengthDelimited, &[2, 8, 1]),
            ];
            let decoded = payloads.into_iter().filter_map(|(kind, payload)| {
                let mut bytes = Vec::new();
                encode_key(number, kind, &mut bytes);
                GenerateRequest::decode(&[&bytes, payload].concat()[..]).ok()
            });
            let mut set = decoded.peekable();
            assert!(set.peek().is_some(), "no payload suits field {number}");
            if let Some(mut request) = set.find(|request| *request != GenerateRequest::default()) {
                let before = request.clone();
                ignored.extend((of(&mut request, None) == plain).then_some(number));
                assert_eq!(request, before);
            }
        }
        // request_id, durable, resume_from, priority, caller, keep_prefix and store
        assert_eq!(ignored, [8, 9, 10, 14, 15, 17, 21]);
    }
}
