def explain(*a): return "x"
