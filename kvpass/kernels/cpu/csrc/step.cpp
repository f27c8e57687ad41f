#include "step.h"

#include <algorithm>

#include "require.h"

namespace kvpass {
namespace {

Index largest_index(const std::vector<Index>& values, const char* complaint) {
  Index largest = -1;
  for (Index value : values) {
    require(value >= 0 && value <= kMaxSize, complaint);
    largest = std::max(largest, value);
  }
  return largest;
}

}  // namespace

Step::Step(std::vector<Index> token_ids_, std::vector<Index> positions_, const std::vector<Index>& lengths,
           std::vector<std::vector<Index>> blocks_, std::vector<Index> wanted_,
           std::vector<std::vector<Index>> sealed_blocks_, std::vector<Index> parents_,
           std::vector<Index> table_rows_, std::vector<std::vector<Visit>> visits_, std::vector<Index> logs_,
           std::vector<Index> horizons_)
    : token_ids(std::move(token_ids_)),
      positions(std::move(positions_)),
      blocks(std::move(blocks_)),
      wanted(std::move(wanted_)),
      sealed_blocks(std::move(sealed_blocks_)),
      parents(std::move(parents_)),
      table_rows(std::move(table_rows_)),
      visits(std::move(visits_)),
      logs(std::move(logs_)),
      horizons(std::move(horizons_)),
      slots(positions),
      sequences(lengths.size()) {
  const Index tokens = token_ids.size();
  if (parents.empty()) parents.assign(tokens, -1);
  require(Index(parents.size()) == tokens, "each token needs one parent");
  require(tokens <= kMaxSize && positions.size() == token_ids.size(), "each token needs one position");
  groups.resize(sequences ? blocks.size() / sequences : 0);
  require(groups.size() * sequences == blocks.size(), "each sequence needs one block table in each group");
  for (Index table = 0; table < Index(blocks.size()); ++table) {
    GroupExtent& group = groups[table / sequences];
    group.last_block = std::max(group.last_block, largest_index(blocks[table], "a block is out of range"));
    if (sealed_blocks.empty()) continue;
    require(sealed_blocks.size() == blocks.size() && sealed_blocks[table].size() == blocks[table].size(),
            "the tables of sealed and exact blocks differ in size");
    group.last_sealed_block =
        std::max(group.last_sealed_block, largest_index(sealed_blocks[table], "a block is out of range"));
  }
  last_token_id = largest_index(token_ids, "a token id is out of range");
  if (horizons.empty()) horizons = positions;
  require(Index(horizons.size()) == tokens, "each token needs one horizon");
  last_position = std::max(largest_index(positions, "a position is out of range"),
                           largest_index(horizons, "a horizon is out of range"));
  if (table_rows.empty()) table_rows = positions;
  require(Index(table_rows.size()) == tokens, "each token needs one row of the position table");
  last_table_row = largest_index(table_rows, "a row of the position table is out of range");
  require(largest_index(wanted, "a wanted row is out of range") < tokens, "a wanted row is out of range");

  Index start = 0;
  for (Index sequence = 0; sequence < sequences; ++sequence) {
    require(lengths[sequence] >= 0 && lengths[sequence] <= tokens - start, "the sequences exceed the tokens");
    const Index end = start + lengths[sequence];
    Index last_block = -1;
    for (Index row = start; row < end; ++row) {
      const Index position = positions[row];
      if (parents[row] != -1) place_draft(row, start);
      if (position >= kBlockSize && (position + 1) % kBlockSize == 0) {
        filling_tiles.push_back({sequence, row, 1, position});
      }
      most_ahead = std::max(most_ahead, horizons[row] - position);
      last_block = std::max({last_block, position / kBlockSize, horizons[row] / kBlockSize});
    }
    for (Index row = start, rows; row < end; row += rows) {
      const auto is_alike = [&](Index other) {
        return horizons[other] / kBlockSize == horizons[row] / kBlockSize;
      };
      for (rows = 1; rows < std::min(kQueryTile, end - row) && is_alike(row + rows);) ++rows;
      tiles.push_back({sequence, row, rows, *std::max_element(&horizons[row], &horizons[row] + rows)});
    }
    for (Index group = 0; group < Index(groups.size()); ++group) {
      groups[group].covers_positions &= last_block < Index(blocks[group * sequences + sequence].size());
    }
    start = end;
  }
  require(start == tokens, "a token belongs to no sequence");
  if (!visits.empty() || !logs.empty()) check_visits();
}

void Step::check_visits() {
  std::vector<bool> is_visited(token_ids.size());
  for (const std::vector<Visit>& own : visits) {
    require(own.empty() || own[0][1] != kNoBlock, "a sequence's first visit must load a state");
    for (const auto [row, loaded, stored] : own) {
      require(row >= 0 && row < Index(is_visited.size()), "a visited row is out of range");
      require(loaded >= kZeros && stored >= kNoBlock, "a state's block is out of range");
      is_visited[row] = true;
      last_state = std::max({last_state, loaded, stored});
    }
  }
  visits_every_row = std::find(is_visited.begin(), is_visited.end(), false) == is_visited.end();
  require(logs.empty() || logs.size() == token_ids.size(), "each token needs one block of the log");
  for (Index block : logs) last_log = std::max(last_log, block);
}

void Step::place_draft(Index row, Index sequence_start) {
  const Index parent = parents[row];
  require(parent >= sequence_start && parent < row, "a parent must be an earlier row of the same sequence");
  require(positions[row] == positions[parent] + 1, "a draft token must stand one position after its parent");
  require(horizons[row] == positions[row], "a draft token must read up to its own position");
  slots[row] = slots[row - 1] + 1;
  require(slots[row] > slots[parent], "a draft's tokens must lie together");
  require(slots[row] / kBlockSize == positions[row] / kBlockSize &&
              (!is_displaced(parent) || positions[row] % kBlockSize > 0),
          "a draft that branches must stay within one block");
}

}  // namespace kvpass
