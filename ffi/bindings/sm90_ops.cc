#include "bindings/sm90_ops.h"

#include "bindings/workspaces.h"
#include "sm90/matmul/launch.h"
#include "sm90/moe/launch.h"
#include "sm90/ragged/launch.h"

namespace megamoe {

nanobind::dict describe(const TileShape& config, int64_t scratch_bytes) {
  nanobind::dict fields;
  fields["name"] = config.name;
  fields["scratch_bytes"] = scratch_bytes;
  fields["rows"] = config.rows;
  fields["columns"] = config.columns;
  fields["stages"] = config.stages;
  fields["cluster_size"] = config.cluster_size;
  fields["only_by_name"] = config.only_by_name;
  return fields;
}

void export_sm90(nanobind::module_& module) {
  module.attr("configs") = nanobind::dict();
  export_moe(module);
  export_matmul(module);
  export_ragged(module);
  export_workspaces(module, [] { moe::preload(), matmul::preload(), ragged::preload(); });
}

}  // namespace megamoe
