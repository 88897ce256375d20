"""How to compute it: spaces of schedules, plans, and generated C and CUDA."""
