"""Run a trained model: generation, chat, log-likelihoods and lm-eval's benchmarks."""
