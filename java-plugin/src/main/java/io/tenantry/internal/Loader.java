package io.tenantry.internal;

import java.io.IOException;
import java.io.InputStream;
import java.nio.file.Files;
import java.nio.file.Path;

/**
 * Loads the native library that the jar holds for this platform, or else one on the library path.
 */
final class Loader {
  private static final String DIRECTORY_PROPERTY = "tenantry.native.dir";
  private static final String LIBRARY = "tenantry_jni";

  private Loader() {}

  static void load() {
    String file = System.mapLibraryName(LIBRARY);
    String platform = System.getProperty("os.name") + "-" + System.getProperty("os.arch");
    String parent = System.getProperty(DIRECTORY_PROPERTY, System.getProperty("java.io.tmpdir"));
    try (InputStream packed = Loader.class.getResourceAsStream(platform + "/" + file)) {
      if (packed == null) {
        loadInstalled(platform);
        return;
      }
      Path directory = Files.createTempDirectory(Path.of(parent), "tenantry");
      Path library = directory.resolve(file).toAbsolutePath();
      try {
        Files.copy(packed, library);
        System.load(library.toString());
      } catch (UnsatisfiedLinkError error) {
        throw new IOException(error.getMessage(), error);
      } finally {
        Files.deleteIfExists(library);
        Files.delete(directory);
      }
    } catch (IOException error) {
      throw new UnsatisfiedLinkError(
          String.format(
              "cannot run Tenantry's native library from %s (%s); set -D%s to a writable folder"
                  + " that is not mounted noexec",
              parent, error, DIRECTORY_PROPERTY));
    }
  }

  private static void loadInstalled(String platform) {
    try {
      System.loadLibrary(LIBRARY);
    } catch (UnsatisfiedLinkError error) {
      throw new UnsatisfiedLinkError(
          "this jar has no native library for "
              + platform
              + "; build it there with `make dist` ("
              + error.getMessage()
              + ")");
    }
  }
}
