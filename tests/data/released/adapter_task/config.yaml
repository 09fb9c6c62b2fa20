max_iterations: 10
prompt:
  system_message: Make spread() return three points of [0, 1], as far apart as can be.
evaluator:
  timeout: 5
