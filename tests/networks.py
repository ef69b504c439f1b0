"""Small models of the usual architectures."""

from flax import linen


class Transformer(linen.Module):
    @linen.compact
    def __call__(self, x):
        for _ in range(3):
            x += linen.SelfAttention(2)(linen.LayerNorm()(x))
            x += linen.Dense(4)(linen.gelu(linen.Dense(8)(linen.RMSNorm()(x))))
        return linen.tanh(linen.Dense(3)(x.mean(1)))


class ResNet(linen.Module):
    """The last scale of each block starts at 0."""

    is_training: bool = True

    @linen.compact
    def __call__(self, x):
        def conv_norm(x, scale=linen.initializers.ones):
            return linen.BatchNorm(not self.is_training, scale_init=scale)(
                linen.Conv(16, (3, 3))(x)
            )

        x = linen.max_pool(linen.relu(conv_norm(x)), (3, 3), (2, 2), "SAME")
        for _ in range(4):
            x = linen.relu(x + conv_norm(linen.relu(conv_norm(x)), linen.initializers.zeros))
        return linen.Dense(3)(x.mean((1, 2)))
