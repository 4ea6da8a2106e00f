"""An auction for the maximum-weight b-matching of users and items, with a limit on the total number of edges.

Each user has one token for each row that the user may have, and each item has one slot for each of its rows. An item's
price is its lowest bid, or 0 while it has a free slot. A row's profit is its value less its item's price. The token
with the highest profit bids next, and evicts the item's lowest bid, whose token then bids again.

A bid exceeds what leaves its user indifferent by `tolerance` times the row's value. So, by linear programming duality,
the optimum is at most `1 + tolerance` times the value of the result.
"""

import numpy as np

from influence.kernels import bare_kernel, inner_kernel

# The element of a binary max-heap. A heap is a slice of an array, given by its start and size.
HEAP_DTYPE = np.dtype([("key", np.float64), ("row", np.int32), ("item", np.int32)])


def run_auction(
    users: np.ndarray, items: np.ndarray, values: np.ndarray, top: int, per_user: int, per_item: int, tolerance: float
) -> tuple[np.ndarray, np.ndarray]:
    """Select rows of nearly the highest summed value within three limits.

    Args:
        users: The user index of each row.
        items: The item index of each row.
        values: float64 [rows]: positive, in descending order.
        top: The maximum number of selected rows.
        per_user: The maximum number for each user.
        per_item: The maximum number for each item.
        tolerance: The bound on the relative loss. The number of bids is at most inversely proportional to it.

    Returns:
        The indices of the selected rows, ascending, and float64 [max(items) + 1]: each item's price.
    """
    option_counts = np.bincount(users)
    option_starts = np.cumsum(option_counts) - option_counts
    slot_counts = np.minimum(np.bincount(items), per_item)
    options = np.empty(len(values), HEAP_DTYPE)
    tokens = np.empty(np.minimum(option_counts, per_user).sum(), HEAP_DTYPE)
    bids = np.empty(slot_counts.sum(), HEAP_DTYPE)
    option_sizes = np.zeros(len(option_counts), np.int64)
    prices = np.zeros(len(slot_counts))
    is_selected = np.zeros(len(values), bool)
    users = users.astype(np.int32)
    _fill_heaps(users, items.astype(np.int32), values, per_user, options, option_starts, option_sizes, tokens)
    _place_bids(
        users,
        values,
        top if top < min(len(tokens), len(bids)) else -1,
        per_item,
        tolerance,
        tokens,
        (options, option_starts, option_sizes),
        (bids, np.cumsum(slot_counts) - slot_counts, np.zeros(len(slot_counts), np.int64)),
        prices,
        is_selected,
    )
    return np.flatnonzero(is_selected), prices


@bare_kernel
def _fill_heaps(
    users: np.ndarray,
    items: np.ndarray,
    values: np.ndarray,
    per_user: int,
    options: np.ndarray,
    option_starts: np.ndarray,
    option_sizes: np.ndarray,
    tokens: np.ndarray,
) -> None:
    """Add each row to its user's options, and a token for each of the user's best rows. Sorted rows form a heap."""
    token_count = 0
    for row in range(len(values)):
        user = users[row]
        _set_element(options, option_starts[user] + option_sizes[user], values[row], row, items[row])
        option_sizes[user] += 1
        if option_sizes[user] <= per_user:
            _set_element(tokens, token_count, values[row], row, 0)
            token_count += 1


@bare_kernel
def _place_bids(
    users: np.ndarray,
    values: np.ndarray,
    top: int,
    per_item: int,
    tolerance: float,
    tokens: np.ndarray,
    option_heaps: tuple[np.ndarray, np.ndarray, np.ndarray],
    bid_heaps: tuple[np.ndarray, np.ndarray, np.ndarray],
    prices: np.ndarray,
    is_selected: np.ndarray,
) -> None:
    """Run the auction until `top` rows are selected (-1 is no limit) or no token has a positive profit.

    Prices only rise, so the keys of options and tokens are upper bounds on profits, which are updated on demand.
    The key of a bid is its negated amount.
    """
    options, option_starts, option_sizes = option_heaps
    bids, bid_starts, bid_sizes = bid_heaps
    token_count = len(tokens)
    selected_count = 0
    while token_count and selected_count != top:
        user = users[tokens[0].row]
        token_count -= 1
        _remove_root(tokens, 0, token_count)
        # With `top`, a token's alternative is to yield to the next token.
        min_profit = tokens[0].key if token_count and top >= 0 else 0.0
        while True:
            start = option_starts[user]
            size = option_sizes[user]
            row = options[start].row
            item = options[start].item
            profit = values[row] - prices[item]
            if profit < options[start].key:
                _replace_root(options, start, size, profit, row, item)
                continue
            if profit <= 0:
                break
            if profit < min_profit:
                _push_element(tokens, 0, token_count, profit, row, 0)
                token_count += 1
                break
            option_sizes[user] = size - 1
            _remove_root(options, start, size - 1)
            next_profit = max(options[start].key, min_profit) if size > 1 else min_profit
            amount = prices[item] + (profit - next_profit) + tolerance * values[row]
            is_selected[row] = True
            bid_start = bid_starts[item]
            if bid_sizes[item] < per_item:
                _push_element(bids, bid_start, bid_sizes[item], -amount, row, item)
                bid_sizes[item] += 1
                if bid_sizes[item] == per_item:
                    prices[item] = -bids[bid_start].key
                selected_count += 1
                break
            evicted_row = bids[bid_start].row
            _replace_root(bids, bid_start, per_item, -amount, row, item)
            prices[item] = -bids[bid_start].key
            is_selected[evicted_row] = False
            user = users[evicted_row]
            evicted_profit = values[evicted_row] - prices[item]
            _push_element(options, option_starts[user], option_sizes[user], evicted_profit, evicted_row, item)
            option_sizes[user] += 1


@inner_kernel
def _set_element(heap: np.ndarray, index: int, key: float, row: int, item: int) -> None:
    heap[index].key = key
    heap[index].row = row
    heap[index].item = item


@inner_kernel
def _push_element(heap: np.ndarray, start: int, size: int, key: float, row: int, item: int) -> None:
    """Add an element to a heap that has `size` elements before the call."""
    index = size
    while index and heap[start + (index - 1) // 2].key < key:
        heap[start + index] = heap[start + (index - 1) // 2]
        index = (index - 1) // 2
    _set_element(heap, start + index, key, row, item)


@inner_kernel
def _replace_root(heap: np.ndarray, start: int, size: int, key: float, row: int, item: int) -> None:
    index = 0
    while 2 * index + 1 < size:
        child = 2 * index + 1
        child += child + 1 < size and heap[start + child + 1].key > heap[start + child].key
        if heap[start + child].key <= key:
            break
        heap[start + index] = heap[start + child]
        index = child
    _set_element(heap, start + index, key, row, item)


@inner_kernel
def _remove_root(heap: np.ndarray, start: int, size: int) -> None:
    """Remove the root of a heap that has `size` elements after the call."""
    last = heap[start + size]
    _replace_root(heap, start, size, last.key, last.row, last.item)
