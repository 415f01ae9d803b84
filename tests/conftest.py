from deployments.loopback import stay_on_this_machine

# Before any test imports Ray or vLLM, and for every process that a test starts.
stay_on_this_machine()
