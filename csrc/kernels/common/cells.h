// A grid with one thread for each cell of a table, however large the table is.
#pragma once

#include "../../platform/gpu.h"
#include "types.h"

namespace ds_rocm_compat::kernels {

struct Cell {
    static constexpr int kThreads = 256;
    static constexpr uint32_t kMostInSheet = 1 << 30;  // so that 32 bits count them
    int64_t row;  // past the table's last, if this thread has no cell
    int column;

    DS_INLINE Cell(uint32_t columns)
    {
        const uint32_t index = blockIdx.x * kThreads + threadIdx.x;
        row = index / columns, column = index % columns;
        if (gridDim.y > 1) row = row < sheet_rows(columns) ? row + int64_t(blockIdx.y) * sheet_rows(columns) : INT64_MAX;
    }

    static constexpr uint32_t sheet_rows(uint32_t columns) { return columns < kMostInSheet ? kMostInSheet / columns : 1; }

    template <typename... Arguments>
    static void launch(void (*kernel)(Arguments...), int64_t rows, int columns, Stream stream, Arguments... given)
    {
        if (!rows || !columns) return;
        const int64_t each = rows < sheet_rows(columns) ? rows : sheet_rows(columns);
        platform::launch(kernel, dim3((each * columns + kThreads - 1) / kThreads, (rows + each - 1) / each), kThreads, 0, stream, given...);
    }
};

}  // namespace ds_rocm_compat::kernels
