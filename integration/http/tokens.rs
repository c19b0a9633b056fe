//! `/tokenize` and `/detokenize`.

use super::*;

#[test]
fn tokens_are_those_of_the_tokenizers_crate_and_spell_the_text_again() {
    // `mistral` adds a BOS and a space.
    for name in ["llama", "mistral"] {
        let (_server, address) = http_server(&model(name), &[]);
        let reference = tokenizers::Tokenizer::from_file(model(name) + "/tokenizer.json").unwrap();
        let tokenize = |body: Value| post(&address, "/tokenize", &body).json(200);
        // The last is longer than the context.
        for text in ["", "the é🦀 sky\n is", &"1 ".repeat(5000)] {
            let plain = tokenize(json!({"prompt": text, "add_special_tokens": false}));
            let expected = reference.encode(text, false).unwrap();
            assert_eq!(
                (&plain["tokens"], &plain["count"]),
                (&json!(expected.get_ids()), &json!(expected.len()))
            );
            let spelled =
                post(&address, "/detokenize", &json!({"tokens": plain["tokens"]})).json(200);
            assert_eq!(spelled, json!({"prompt": text}));
        }
        let described = json!({"description": "Any size.", "type": "integer"});
        for (path, body) in [
            (COMPLETIONS, json!({"prompt": "the sky", "max_tokens": 1})),
            (CHAT, chat("Hello", json!({"response_format": schema_format(described)}))),
        ] {
            let answer =
                post(&address, path, &with(body.clone(), json!({"return_token_ids": true})));
            assert_eq!(
                tokenize(body)["tokens"],
                answer.json(200)["choices"][0]["prompt_token_ids"]
            );
        }
        let pieces = tokenize(json!({"prompt": "🦀", "return_token_strs": true}));
        assert_eq!(pieces["token_strs"].as_array().unwrap().last().unwrap(), r"bytes:\x80");
        for (path, body, words) in [
            ("/tokenize", json!({"prompt": [1]}), "must be a string"),
            ("/tokenize", json!({"prompt": "a".repeat(3 << 20)}), "at most 2097152 bytes"),
            ("/detokenize", json!({"tokens": [1, 99_999]}), "has 99999 at index 1"),
            ("/detokenize", json!({"tokens": [-1]}), "a list of token ids"),
        ] {
            assert_error(post(&address, path, &body), 400, "invalid_value", words);
        }
    }
}
