from torch import Tensor

from flatness.engine.search.balls import WeightBall


class ElementBall(WeightBall):
    """Each weight is a part (Andriushchenko et al., 2023), so rescaling a single channel changes nothing."""

    is_by_element = True

    def lengths(self, vector: Tensor) -> Tensor:
        return vector.abs()

    def scaled(self, vector: Tensor, factors: Tensor) -> Tensor:
        return vector * factors

    def draw(self, normals: Tensor) -> Tensor:
        """Gaussian, as they define it. On the surface, each weight would have only two values."""
        return self.radii * normals
