"""A worker extension that shows how a model was sharded."""


class WeightShapes:
    def weight_shapes(self):
        return {name: list(weight.shape) for name, weight in self.get_model().named_parameters()}
