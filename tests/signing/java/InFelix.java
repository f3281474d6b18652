import io.tenantry.Node;
import io.tenantry.Recipient;
import io.tenantry.TenantryException;
import java.io.ByteArrayInputStream;
import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.io.InputStream;
import java.nio.charset.StandardCharsets;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import java.util.ServiceLoader;
import java.util.jar.JarEntry;
import java.util.jar.JarOutputStream;
import java.util.jar.Manifest;
import org.osgi.framework.Bundle;
import org.osgi.framework.BundleActivator;
import org.osgi.framework.BundleContext;
import org.osgi.framework.FrameworkUtil;
import org.osgi.framework.launch.Framework;
import org.osgi.framework.launch.FrameworkFactory;

/**
 * Installs the jar in Apache Felix, beside a bundle that uses it. The jar is not on the class path.
 * Arguments: the jar, a folder for Felix, an identity directory, and the packages of ActiveMQ and
 * JMS that the framework is to export.
 */
public final class InFelix {
  private InFelix() {}

  public static void main(String[] arguments) throws Exception {
    Framework felix =
        ServiceLoader.load(FrameworkFactory.class)
            .findFirst()
            .orElseThrow()
            .newFramework(
                Map.of(
                    "org.osgi.framework.storage", arguments[1],
                    "identity", arguments[2],
                    "org.osgi.framework.system.packages.extra", arguments[3]));
    felix.start();
    try {
      BundleContext context = felix.getBundleContext();
      // The second round needs the native library again, under another class loader.
      for (int round = 0; round < 2; round++) {
        Bundle tenantry = context.installBundle(Path.of(arguments[0]).toUri().toString());
        tenantry.start();
        Bundle user = context.installBundle("user", userBundle());
        user.start();
        user.uninstall();
        tenantry.uninstall();
      }
    } finally {
      felix.stop();
      felix.waitForStop(0);
    }
  }

  private static InputStream userBundle() throws IOException {
    Manifest manifest = new Manifest();
    Map.of(
            "Manifest-Version", "1.0",
            "Bundle-ManifestVersion", "2",
            "Bundle-SymbolicName", "user",
            "Bundle-Activator", "InFelix$User",
            "Import-Package", "org.osgi.framework,io.tenantry;version=\"[0.1,1)\"",
            "DynamicImport-Package", "*")
        .forEach(manifest.getMainAttributes()::putValue);
    ByteArrayOutputStream bytes = new ByteArrayOutputStream();
    try (JarOutputStream jar = new JarOutputStream(bytes, manifest);
        InputStream user = InFelix.class.getResourceAsStream("InFelix$User.class")) {
      jar.putNextEntry(new JarEntry("InFelix$User.class"));
      user.transferTo(jar);
    }
    return new ByteArrayInputStream(bytes.toByteArray());
  }

  /** Runs inside its own bundle. */
  public static final class User implements BundleActivator {
    @Override
    public void start(BundleContext context) throws Exception {
      try (Node node = Node.open(Path.of(context.getProperty("identity")))) {
        Bundle bundle = FrameworkUtil.getBundle(Node.class);
        System.out.println(bundle.getSymbolicName() + " " + bundle.getVersion());
        byte[] sealed = node.seal(new byte[] {'o', 'k'}, "jobs", Recipient.group("workers"));
        System.out.println(new String(node.unseal(sealed, "jobs").body(), StandardCharsets.UTF_8));
        System.out.println(node.sslContext().getProtocol());
        try {
          node.unseal(sealed, "other");
        } catch (TenantryException refusal) {
          System.out.println(refusal.kind());
        }
        for (String name :
            List.of("io.tenantry.internal.Native", "io.tenantry.jms.javax.Messages")) {
          System.out.println(use(context.getBundle(), name, node));
        }
      }
    }

    /** Signs and verifies an object message with the helper of this name, if that can be loaded. */
    private static Object use(Bundle own, String helper, Node node) throws Exception {
      Class<?> messages;
      Class<?>[] types;
      try {
        messages = own.loadClass(helper);
        types =
            new Class<?>[] {
              Node.class, own.loadClass("javax.jms.Message"), own.loadClass("javax.jms.Destination")
            };
      } catch (ClassNotFoundException missing) {
        return "no " + missing.getMessage().split(" ")[0];
      }
      String commands = "org.apache.activemq.command.";
      Object queue =
          own.loadClass(commands + "ActiveMQQueue")
              .getConstructor(String.class)
              .newInstance("jobs");
      Object message =
          own.loadClass(commands + "ActiveMQObjectMessage").getConstructor().newInstance();
      message.getClass().getMethod("setObject", java.io.Serializable.class).invoke(message, "job");
      messages.getMethod("sign", types).invoke(null, node, message, queue);
      return messages.getMethod("verify", types).invoke(null, node, message, queue);
    }

    @Override
    public void stop(BundleContext context) {}
  }
}
