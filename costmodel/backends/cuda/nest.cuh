#define EACH_ROW(i) if (const offset i = top; true)
#define EACH_VECTOR(i, end) if (const offset i = begin; true)
