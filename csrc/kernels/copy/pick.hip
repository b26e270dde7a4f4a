#include "copy.h"
#include "../common/sums.h"

namespace ds_rocm_compat::kernels {
namespace {

constexpr int kPicksAtOnce = 8;  // for each thread, so that their loads wait together

template <typename Unit> __global__ __launch_bounds__(kLargestTeam) void pick_rows(Pick p, int team)
{
    const uint32_t row = team_index(team), matrix = row / p.kept;
    if (matrix >= p.matrices) return;
    const int* picks = p.picks + matrix * p.kept;
    const Unit* from = static_cast<const Unit*>(p.from) + matrix % p.sources * p.strides[0] + p.picks[row] * p.strides[1];
    Unit* to = static_cast<Unit*>(p.to) + int64_t(row) * p.kept;
    for (int first = threadIdx.x & (team - 1); first < p.kept; first += kPicksAtOnce * team) {
        int columns[kPicksAtOnce];
        Unit units[kPicksAtOnce];
#pragma unroll
        for (int i = 0; i < kPicksAtOnce; i++) columns[i] = picks[min(first + i * team, p.kept - 1)];
#pragma unroll
        for (int i = 0; i < kPicksAtOnce; i++) units[i] = from[columns[i] * p.strides[2]];
#pragma unroll
        for (int i = 0; i < kPicksAtOnce; i++)
            if (first + i * team < p.kept) to[first + i * team] = units[i];
    }
}

}  // namespace

void launch(const Pick& p, Stream stream)
{
    if (!p.matrices || !p.kept) return;
    const Teams teams(p.matrices * p.kept, p.kept, kPicksAtOnce);
    dispatch_unit(p.element_size,
                  [&](auto unit) { platform::launch(pick_rows<decltype(unit)>, teams.blocks, teams.threads, 0, stream, p, teams.size); });
}

}  // namespace ds_rocm_compat::kernels
