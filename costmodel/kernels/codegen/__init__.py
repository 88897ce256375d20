"""From stages to source text, in a form that both C and CUDA compile."""
