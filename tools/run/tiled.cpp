#include <utility>

#include <weft/tiled_matmul.hpp>

#include "run/operators.hpp"

namespace weft::tools {
namespace {

using Tiles = std::vector<std::vector<Tensor>>;

struct GridSize {
    std::size_t height = 1;
    std::size_t width = 1;
};

std::string tile_name(std::string_view matrix, std::size_t row, std::size_t column) {
    return fmt::format("{}.{}.{}", matrix, row, column);
}

// Measured along the first row and column. A tile missing within that, or one beyond it, is refused later.
GridSize grid_size(const Inputs& inputs, std::string_view matrix) {
    GridSize size;
    while (inputs.has(tile_name(matrix, size.height, 0))) {
        ++size.height;
    }
    while (inputs.has(tile_name(matrix, 0, size.width))) {
        ++size.width;
    }
    return size;
}

template <class Make>
Tiles make_tiles(std::string_view matrix, GridSize size, const Make& make) {
    Tiles tiles(size.height);
    for (std::size_t row = 0; row < size.height; ++row) {
        for (std::size_t column = 0; column < size.width; ++column) {
            tiles[row].push_back(make(tile_name(matrix, row, column), row, column));
        }
    }
    return tiles;
}

Tiles tiles_like(const Tiles& model, Stream& stream) {
    return make_tiles("", {model.size(), model.front().size()},
                      [&](const std::string& /*name*/, std::size_t row, std::size_t column) {
                          return Tensor(model[row][column].shape(), model[row][column].dtype(), stream);
                      });
}

TileGrid views_of(const Tiles& tiles) {
    TileGrid grid;
    for (const std::vector<Tensor>& row : tiles) {
        grid.emplace_back(row.begin(), row.end());
    }
    return grid;
}

void add_tiles(std::string_view matrix, Tiles tiles, Outputs& outputs) {
    for (std::size_t row = 0; row < tiles.size(); ++row) {
        for (std::size_t column = 0; column < tiles[row].size(); ++column) {
            outputs.add(tile_name(matrix, row, column), std::move(tiles[row][column]));
        }
    }
}

bool has_gradient(const Inputs& inputs, GridSize size) {
    std::vector<std::string> names;
    for (std::size_t tile = 0; tile < size.height * size.width; ++tile) {
        names.push_back(tile_name("dc", tile / size.width, tile % size.width));
    }
    return inputs.has_all_or_none(names);
}

}  // namespace

// A tiled product is the work of one device, so the other ranks only wait for rank 0's verdict.
void run_tiled(const Run& run) {
    if (!run.job.is_root()) {
        return;
    }
    Inputs& inputs = run.inputs;
    const DType dtype = inputs.working_type("a.0.0", run.request.dtype);
    const auto read = [&](const std::string& name, std::size_t /*row*/, std::size_t /*column*/) {
        require(!name.starts_with('a') || inputs.working_type(name, run.request.dtype) == dtype,
                "{}: tensors 'a.0.0' and '{}' differ in type: choose one with --dtype", run.request.in, name);
        return inputs.read(name, Shard::whole(inputs.matrix_shape(name)), dtype, run.stream);
    };
    const Tiles a = make_tiles("a", grid_size(inputs, "a"), read);
    const Tiles b = make_tiles("b", grid_size(inputs, "b"), read);
    const GridSize c_size{a.size(), b.front().size()};
    const Tiles dc = has_gradient(inputs, c_size) ? make_tiles("dc", c_size, read) : Tiles();
    inputs.refuse_strays({"a", "b", "dc"}, "tiled reads full grids a.I.L, b.L.J and dc.I.J, counted from 0");

    const GemmPolicy policy{.tune = false};
    add_tiles("c", tiled_matmul(views_of(a), views_of(b), run.stream, policy), run.outputs);
    if (!dc.empty()) {
        Tiles da = tiles_like(a, run.stream);
        Tiles db = tiles_like(b, run.stream);
        tiled_matmul_backward(views_of(a), views_of(b), views_of(dc), views_of(da), views_of(db), run.stream,
                              {.policy = policy});
        add_tiles("da", std::move(da), run.outputs);
        add_tiles("db", std::move(db), run.outputs);
    }
}

}  // namespace weft::tools
