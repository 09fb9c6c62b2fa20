import Lake
open Lake DSL

package shapes
require units from git "../units"
@[default_target] lean_lib Shapes
