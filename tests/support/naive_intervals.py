"""A reference implementation of interval merging, for eras and observation periods."""


def merge_intervals_naively(events, max_gap_days):
    """Merge `(group, start, end)` events into `(group, first_day, last_day, event_count, gap_days)` intervals."""
    intervals = []
    for group, start, end in sorted(events):
        if intervals and intervals[-1][0] == group and start - intervals[-1][2] <= max_gap_days:
            _, first_day, last_day, event_count, gap_days = intervals.pop()
            intervals.append(
                (group, first_day, max(last_day, end), event_count + 1, gap_days + max(start - last_day, 0))
            )
        else:
            intervals.append((group, start, end, 1, 0))
    return intervals
