"""Minimum-cost bipartite matching on a sparse cost matrix, where rows may stay unassigned."""

import numpy as np

from floorflow_common.array_types import Float64Array, Int64Array
from floorflow_common.jit import jit_kernel


@jit_kernel
def solve_sparse_assignment(
    row_offsets: Int64Array, columns: Int64Array, costs: Float64Array, column_count: int
) -> Int64Array:
    """Return each row's column in the minimum-cost assignment, or -1 (unassigned, at cost 0).

    The matrix is in CSR format: row r has entries row_offsets[r] : row_offsets[r + 1] of `columns`
    and `costs`. Uses shortest augmenting paths (Jonker and Volgenant). A search visits only rows
    that compete for the same columns, so its time depends on the size of the connected component.
    """
    row_count = len(row_offsets) - 1
    # The dummy column `column_count + r` represents leaving row r unassigned.
    padded_count = column_count + row_count
    column_of_row, row_of_column = np.full(row_count, -1), np.full(padded_count, -1)
    row_duals, column_duals = np.zeros(row_count), np.zeros(padded_count)
    distances = np.full(padded_count, np.inf)
    predecessors = np.empty(padded_count, np.int64)
    # The columns that a search has reached: `settled_count` final ones, then the frontier.
    visited = np.empty(padded_count, np.int64)
    is_settled = np.zeros(padded_count, np.bool_)
    for new_row in range(row_count):
        # Dijkstra's algorithm on the reduced costs, until it settles a free column.
        row = new_row
        visited_count = settled_count = 0
        path_length = 0.0
        while row >= 0:
            for entry in range(row_offsets[row], row_offsets[row + 1] + 1):
                is_real = entry < row_offsets[row + 1]
                column = columns[entry] if is_real else column_count + row
                distance = (
                    path_length
                    + (costs[entry] if is_real else 0)
                    - row_duals[row]
                    - column_duals[column]
                )
                if distance < distances[column] and not is_settled[column]:
                    if distances[column] == np.inf:
                        visited[visited_count] = column
                        visited_count += 1
                    distances[column], predecessors[column] = distance, row
            nearest = settled_count
            for i in range(settled_count + 1, visited_count):
                if distances[visited[i]] < distances[visited[nearest]]:
                    nearest = i
            column = visited[nearest]
            visited[nearest], visited[settled_count] = visited[settled_count], column
            is_settled[column] = True
            settled_count += 1
            path_length = distances[column]
            row = row_of_column[column]

        # Update the dual variables, and reset the search state.
        row_duals[new_row] += path_length
        for i in range(visited_count):
            j = visited[i]
            if is_settled[j] and row_of_column[j] >= 0:
                row_duals[row_of_column[j]] += path_length - distances[j]
                column_duals[j] -= path_length - distances[j]
            distances[j] = np.inf
            is_settled[j] = False
        # Augment along the path.
        while column >= 0:
            row = predecessors[column]
            row_of_column[column] = row
            column_of_row[row], column = column, column_of_row[row]
    for row in range(row_count):
        if column_of_row[row] >= column_count:
            column_of_row[row] = -1
    return column_of_row
