// Answers each line of a file with llama.cpp, all in parallel, greedily and to a fixed length.
// Its own batched benchmark feeds random tokens, which a router treats unlike text.
//
//     llama-job MODEL PROMPTS TOKENS THREADS SECONDS
//
// Prints the seconds that each pass took, and then the first answer. It stops early after SECONDS,
// once it has timed the prompts and three passes of decoding.

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <string>
#include <vector>

#include "llama.h"

using Tokens = std::vector<llama_token>;

static void require(bool holds, const char *what) {
    if (!holds) {
        std::cerr << "cannot " << what << '\n';
        std::exit(1);
    }
}

int main(int count, char **args) {
    require(count == 6, "run without MODEL PROMPTS TOKENS THREADS SECONDS");
    const int output_tokens = std::stoi(args[3]), threads = std::stoi(args[4]);
    llama_backend_init();
    llama_model *model = llama_model_load_from_file(args[1], llama_model_default_params());
    require(model, "load the model");
    const llama_vocab *vocab = llama_model_get_vocab(model);

    std::vector<Tokens> pending;
    int prompt_tokens = 0;
    std::ifstream file(args[2]);
    for (std::string line; std::getline(file, line);) {
        Tokens tokens(line.size() + 2);
        const int length = llama_tokenize(vocab, line.data(), line.size(), tokens.data(),
                                          tokens.size(), true, false);
        require(length > 0, "tokenize a prompt");
        tokens.resize(length);
        prompt_tokens += length;
        pending.push_back(tokens);
    }
    const int sequences = pending.size();

    // One pass takes all prompts, and one small cache leaves the most memory for weights.
    llama_context_params params = llama_context_default_params();
    params.n_ctx = prompt_tokens + sequences * output_tokens;
    params.n_batch = params.n_ubatch = prompt_tokens;
    params.n_seq_max = params.n_outputs_max = sequences;
    params.n_threads = params.n_threads_batch = threads;
    params.kv_unified = true;
    llama_context *context = llama_init_from_model(model, params);
    require(context, "make a context for so many sequences");

    llama_batch batch = llama_batch_init(prompt_tokens, 0, 1);
    std::vector<int> lengths(sequences), last_rows(sequences);
    std::string first_answer;
    double seconds_left = std::stod(args[5]);
    for (int step = 0; step < output_tokens && (step < 4 || seconds_left > 0); step++) {
        const auto start = std::chrono::steady_clock::now();
        int row = 0;
        for (int sequence = 0; sequence < sequences; sequence++) {
            for (const llama_token token : pending[sequence]) {
                batch.token[row] = token;
                batch.pos[row] = lengths[sequence]++;
                batch.n_seq_id[row] = 1;
                batch.seq_id[row][0] = sequence;
                batch.logits[row++] = false;
            }
            last_rows[sequence] = row - 1;
            batch.logits[row - 1] = true;
        }
        batch.n_tokens = row;
        require(llama_decode(context, batch) == 0, "decode");
        for (int sequence = 0; sequence < sequences; sequence++) {
            const float *logits = llama_get_logits_ith(context, last_rows[sequence]);
            const float *best = std::max_element(logits, logits + llama_vocab_n_tokens(vocab));
            pending[sequence] = {static_cast<llama_token>(best - logits)};
        }
        char piece[256];
        const int bytes = llama_token_to_piece(vocab, pending[0][0], piece, sizeof piece, 0, false);
        first_answer.append(piece, std::max(bytes, 0));
        const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
        seconds_left -= taken.count();
        std::cout << taken.count() << ' ';
    }
    std::cout << '\n' << first_answer << '\n';
}
