// The entry point of an exported network. Before it come call_table.c, and the generated TABLE, PLACES and CONSTANTS.

enum { DONE, INDEX_OUT_OF_RANGE, WRONG_PROCESSOR };

// `weights` holds weights.bin, and `arena` has the bytes that network.json asks for. Both start on a cache line.
// The inputs and outputs are dense, in C order. Calls may overlap if each has its own arena.
int run_network(const char* weights, char* arena, void* const* inputs, void* const* outputs) {
  if (!(HAS_INSTRUCTIONS)) return WRONG_PROCESSOR;
  int fault = 0;
  void* const addresses[] = {PLACES};
  run_steps(TABLE, 0, sizeof TABLE / sizeof *TABLE, addresses, &fault);
  return fault ? INDEX_OUT_OF_RANGE : DONE;
}
