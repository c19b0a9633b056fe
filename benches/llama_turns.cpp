// Answers prompts with llama.cpp, one after another in one process, greedily and to a fixed length.
//
//     llama-turns MODEL TOKENS THREADS PROMPT...
//
// Prints a line for each prompt: its tokens, the seconds to the first token, the seconds for the
// others, and the bytes that the disk read for those.

#include <sys/resource.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <iostream>
#include <string>
#include <vector>

#include "llama.h"

static double now() {
    const auto time = std::chrono::steady_clock::now().time_since_epoch();
    return std::chrono::duration<double>(time).count();
}

static long bytes_read() {
    rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return 512 * usage.ru_inblock;
}

int main(int count, char **args) {
    if (count < 5) return 2;
    llama_backend_init();
    llama_model *model = llama_model_load_from_file(args[1], llama_model_default_params());
    if (!model) return 1;
    const llama_vocab *vocab = llama_model_get_vocab(model);
    llama_context_params params = llama_context_default_params();
    params.n_ctx = params.n_batch = params.n_ubatch = 512;
    params.n_threads = params.n_threads_batch = std::stoi(args[3]);
    llama_context *context = llama_init_from_model(model, params);
    if (!context) return 1;

    for (char **prompt = args + 4; *prompt; prompt++) {
        std::vector<llama_token> tokens(params.n_ctx);
        const int length = llama_tokenize(vocab, *prompt, std::strlen(*prompt), tokens.data(),
                                          tokens.size(), true, true);
        if (length <= 0) return 1;
        tokens.resize(length);
        llama_memory_clear(llama_get_memory(context), true);
        const double start = now();
        double first = 0;
        long read_before = 0;
        for (int step = 0; step < std::stoi(args[2]); step++) {
            if (llama_decode(context, llama_batch_get_one(tokens.data(), tokens.size()))) return 1;
            const float *logits = llama_get_logits_ith(context, -1);
            const float *best = std::max_element(logits, logits + llama_vocab_n_tokens(vocab));
            tokens = {static_cast<llama_token>(best - logits)};
            if (step == 0) first = now(), read_before = bytes_read();
        }
        std::cout << length << ' ' << first - start << ' ' << now() - first << ' '
                  << bytes_read() - read_before << std::endl;
    }
}
