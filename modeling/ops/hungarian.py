"""The assignment problem, solved exactly by shortest augmenting paths (Jonker and Volgenant, 1987).

It is written in tensors, so that it compiles for an accelerator with the rest of the step.
"""

import tensorflow as tf

_INFINITY = 1e30


def match(cost: tf.Tensor, valid: tf.Tensor) -> tf.Tensor:
    """Gives each valid row a column of its own, at the least total cost.

    cost: [batch, rows, columns]; valid: bool [batch, rows]. Rows for which no column is left go
    without. Returns int32 [batch, columns]: each column's row, or -1.
    """
    _, rows, columns = cost.shape
    cost = tf.where(tf.math.is_finite(cost), cost, 0.0)  # a non-finite step must still end
    valid &= tf.cumsum(tf.cast(valid, tf.int32), axis=1) <= columns
    needed = tf.reduce_max(tf.where(valid, tf.range(rows) + 1, 0))
    prices = tf.zeros_like(cost[:, 0])
    _, owners, _ = tf.while_loop(
        lambda row, *_: row < needed,
        lambda row, *state: (row + 1, *_add_row(cost, row, tf.gather(valid, row, axis=1), *state)),
        (tf.constant(0), tf.cast(prices, tf.int32) - 1, prices),
    )
    return owners


def _add_row(
    cost: tf.Tensor, row: tf.Tensor, valid: tf.Tensor, owners: tf.Tensor, prices: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Dijkstra's search from `row` to a free column, and then every row on the way moves up one.

    `prices` are the columns' dual variables, which keep every reduced cost from being negative.
    """
    columns = tf.range(cost.shape[2])

    def at(table: tf.Tensor, index: tf.Tensor) -> tf.Tensor:
        return tf.gather(table, tf.maximum(index, 0), batch_dims=1)

    def settle_nearest(
        active: tf.Tensor, end: tf.Tensor, distance: tf.Tensor, via: tf.Tensor, seen: tf.Tensor
    ) -> tuple[tf.Tensor, ...]:
        nearest = tf.argmin(tf.where(seen, _INFINITY, distance), axis=1, output_type=tf.int32)
        end = tf.where(active, nearest, end)
        active &= at(owners, end) >= 0
        seen |= active[:, None] & (columns == end[:, None])
        onward = at(cost, at(owners, end)) - prices
        onward += (at(distance, end) - at(onward, end))[:, None]
        shorter = active[:, None] & ~seen & (onward < distance)
        via = tf.where(shorter, end[:, None], via)
        return active, end, tf.where(shorter, onward, distance), via, seen

    nowhere = tf.zeros_like(owners) - 1
    start = valid, nowhere[:, 0], tf.gather(cost, row, axis=1) - prices, nowhere, nowhere > 0
    limit = cost.shape[2] + 1
    _, end, distance, via, seen = tf.while_loop(
        lambda active, *_: tf.reduce_any(active), settle_nearest, start, maximum_iterations=limit
    )

    def move_up(column: tf.Tensor, moved: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        before = tf.where(column >= 0, at(via, column), -1)
        newcomer = tf.where(before >= 0, at(owners, before), row)
        return before, tf.where(columns == column[:, None], newcomer[:, None], moved)

    _, moved = tf.while_loop(lambda column, _: tf.reduce_any(column >= 0), move_up, (end, owners))
    return moved, prices + tf.where(seen, distance - at(distance, end)[:, None], 0.0)
