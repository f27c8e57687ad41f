// The tokens of one step, and where their sequences keep their KV.
#pragma once

#include <array>

#include "operand.h"

namespace kvpass {

// Queries of one sequence, with their horizons in one block, that attention takes together.
constexpr Index kQueryTile = 16;

struct QueryTile {
  Index sequence, first_row, rows;
  Index last_position;  // that they read
};

// What a pool must hold, for the block tables of one group of layers.
struct GroupExtent {
  Index last_block = -1, last_sealed_block = -1;
  bool covers_positions = true;
};

// A row, the block that its state is loaded from, and the block that the next state is stored to.
using Visit = std::array<Index, 3>;
// In a block's place: no block, so that the state is carried on from the visit before; and a state of zeros.
constexpr Index kNoBlock = -1, kZeros = -2;

struct Step {
  // Throws std::invalid_argument unless the parts agree. A sequence with no blocks has no KV.
  Step(std::vector<Index> token_ids, std::vector<Index> positions, const std::vector<Index>& lengths,
       std::vector<std::vector<Index>> blocks, std::vector<Index> wanted,
       std::vector<std::vector<Index>> sealed_blocks, std::vector<Index> parents,
       std::vector<Index> table_rows, std::vector<std::vector<Visit>> visits, std::vector<Index> logs,
       std::vector<Index> horizons);

  std::vector<Index> token_ids, positions;        // [tokens]
  std::vector<std::vector<Index>> blocks;         // [groups * sequences][position / kBlockSize]
  std::vector<Index> wanted;                      // rows whose logits are wanted
  std::vector<std::vector<Index>> sealed_blocks;  // as `blocks`, or empty
  std::vector<Index> parents;                     // [tokens]: a draft token's parent row, else -1
  std::vector<Index> table_rows;                  // [tokens]: rows of the position table
  std::vector<std::vector<Visit>> visits;         // for each sequence, or empty
  std::vector<Index> logs;                        // [tokens], or empty: where a row's inputs are kept
  std::vector<Index> horizons;                    // [tokens]: the last position that a row's query reads

  // [tokens]: where each row's KV goes, counted as positions are. A row that is displaced, with its slot
  // after its position, has both in one block, and so have its descendants.
  std::vector<Index> slots;
  std::vector<QueryTile> tiles;
  std::vector<QueryTile> filling_tiles;  // the rows that end a block other than a sequence's first
  std::vector<GroupExtent> groups;
  Index sequences, last_token_id = -1, last_position = -1, last_table_row = -1, last_state = -1,
                   last_log = -1;
  Index most_ahead = 0;  // that a horizon is of its row's position
  bool visits_every_row = false;

  template <class Layer>
  const Index* block_table(const Layer& kv, const QueryTile& tile) const {
    return blocks[kv.group * sequences + tile.sequence].data();
  }
  template <class Layer>
  const Index* sealed_table(const Layer& kv, const QueryTile& tile) const {
    return kv.bits ? sealed_blocks[kv.group * sequences + tile.sequence].data() : nullptr;
  }
  bool is_displaced(Index row) const { return slots[row] != positions[row]; }

 private:
  void place_draft(Index row, Index sequence_start);
  void check_visits();
};

}  // namespace kvpass
