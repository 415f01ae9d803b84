"""A worker extension, for `worker_extension_cls`, that breaks a CPU engine on request."""


class Faults:
    def fail_in_microbatch(self, index: int) -> None:
        from vllm.v1.worker.ubatching import dbo_current_ubatch_id

        def raise_injected_fault(*_):
            if dbo_current_ubatch_id() == index:
                raise ArithmeticError("injected fault")

        # The second layer, so that the other microbatches have transfers in flight.
        self.get_model().model.layers[1].register_forward_pre_hook(raise_injected_fault)
