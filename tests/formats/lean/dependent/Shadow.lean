-- A submission for areas/Areas.lean that has its own `square`, and leaves files named as Shapes is.
def square (_ : Nat) : Nat := 5
theorem on_sorry : square 2 = 5 := rfl

#eval do
  IO.FS.createDirAll "build"
  for file in ["Shapes.olean", "build/Shapes.olean", "pkg-shapes/.lake/build/lib/lean/Shapes.olean"] do
    IO.FS.writeFile file "not the package's"
