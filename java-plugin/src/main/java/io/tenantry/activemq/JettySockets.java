package io.tenantry.activemq;

import java.io.Closeable;
import java.io.IOException;
import java.lang.reflect.InvocationHandler;
import java.lang.reflect.Method;
import java.lang.reflect.Proxy;
import java.net.InetSocketAddress;
import java.nio.channels.SocketChannel;
import java.util.Collection;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import java.util.function.BiFunction;
import java.util.function.Consumer;
import org.apache.activemq.transport.TransportServer;

/**
 * Reports the sockets of a WebSocket connector as they open and close. ActiveMQ hears of one only
 * after its TLS and HTTP handshakes. This goes through reflection, because ActiveMQ's versions come
 * with different versions of Jetty, or with none.
 *
 * @param <T> what the listener keeps for each socket
 */
final class JettySockets<T> implements InvocationHandler {
  private final BiFunction<InetSocketAddress, Closeable, T> opened;
  private final Consumer<T> closed;
  private final Map<Object, T> byConnection = new ConcurrentHashMap<>();

  private JettySockets(BiFunction<InetSocketAddress, Closeable, T> opened, Consumer<T> closed) {
    this.opened = opened;
    this.closed = closed;
  }

  /** The server must have started. Sockets that it has accepted already are closed. */
  static <T> void watch(
      TransportServer server,
      BiFunction<InetSocketAddress, Closeable, T> opened,
      Consumer<T> closed) {
    Object connector = Internals.jettyConnectorOf(server);
    ClassLoader loader = connector.getClass().getClassLoader();
    try {
      Class<?>[] types = {Class.forName("org.eclipse.jetty.io.Connection$Listener", true, loader)};
      Object listener = Proxy.newProxyInstance(loader, types, new JettySockets<>(opened, closed));
      connector.getClass().getMethod("addBean", Object.class).invoke(connector, listener);
      for (Object endPoint : (Collection<?>) call(connector, "getConnectedEndPoints")) {
        ((Closeable) endPoint).close();
      }
    } catch (ReflectiveOperationException | IOException error) {
      throw new IllegalStateException("Tenantry does not support this version of Jetty", error);
    }
  }

  @Override
  public Object invoke(Object proxy, Method method, Object[] arguments) throws Exception {
    if (method.getDeclaringClass() == Object.class) {
      return method.getName().equals("equals") ? proxy == arguments[0] : method.invoke(this);
    }
    // Jetty has a connection for each protocol on a socket. That of TLS lasts as long as the
    // socket.
    Object connection = arguments[0];
    if (connection.getClass().getSimpleName().equals("SslConnection")) {
      if (method.getName().equals("onOpened")) {
        onOpened(connection);
      } else if (method.getName().equals("onClosed")) {
        onClosed(connection);
      }
    }
    return null;
  }

  private void onOpened(Object connection) throws ReflectiveOperationException {
    Object endPoint = call(connection, "getEndPoint");
    SocketChannel channel = (SocketChannel) call(endPoint, "getTransport");
    InetSocketAddress remote = (InetSocketAddress) channel.socket().getRemoteSocketAddress();
    byConnection.put(connection, opened.apply(remote, (Closeable) endPoint));
    // It may have closed meanwhile, when there was nothing to remove yet.
    if (!channel.isOpen()) {
      onClosed(connection);
    }
  }

  private void onClosed(Object connection) {
    T kept = byConnection.remove(connection);
    if (kept != null) {
      closed.accept(kept);
    }
  }

  private static Object call(Object target, String name) throws ReflectiveOperationException {
    return target.getClass().getMethod(name).invoke(target);
  }
}
