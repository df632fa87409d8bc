"""What is computed from fitted parameters and rows: scores, diagnostics, rotations, rules for k."""
